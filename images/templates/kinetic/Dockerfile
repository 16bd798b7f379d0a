# `recipe image push NAME --for kinetic`: the image, with Kinetic's runner at the path that its Jobs name.
# Python looks for imports beside a script first, so the runner's packages in /app reach no other process.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

USER 0
ARG INDEX_URL=https://pypi.org/simple
COPY build-tools.txt requirements.txt /opt/rl-recipes/kinetic/
RUN cd /opt/rl-recipes/kinetic \
 && export PYTHONDONTWRITEBYTECODE=1 HOME=/tmp/build \
 && python3 -m venv /tmp/build \
 && /tmp/build/bin/pip install --quiet --disable-pip-version-check --no-compile --index-url "$INDEX_URL" \
      --require-hashes --only-binary :all: -r build-tools.txt \
 && /tmp/build/bin/uv pip sync --python /opt/venv --target /app --no-cache --default-index "$INDEX_URL" \
      --require-hashes --only-binary :all: requirements.txt \
 && cp /app/kinetic/runner/remote_runner.py /app/ \
 && rm -rf /tmp/build /tmp/*.lock
USER 1000
RUN python3 -B /app/remote_runner.py --help > /dev/null
