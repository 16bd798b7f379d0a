# `recipe image push NAME --for kuberay`: the image, with the Ray that KubeRay starts in every pod.
# It has an environment of its own, so the trainer's packages are exactly the image's.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

USER 0
ARG INDEX_URL=https://pypi.org/simple
COPY build-tools.txt requirements.txt /opt/rl-recipes/kuberay/
RUN cd /opt/rl-recipes/kuberay \
 && export HOME=/tmp/build \
 && python3 -m venv /tmp/build \
 && /tmp/build/bin/pip install --quiet --disable-pip-version-check --no-compile --index-url "$INDEX_URL" \
      --require-hashes --only-binary :all: -r build-tools.txt \
 && python3 -m venv --without-pip /opt/ray \
 && /tmp/build/bin/uv pip sync --python /opt/ray --compile-bytecode --no-cache --default-index "$INDEX_URL" \
      --require-hashes --only-binary :all: requirements.txt \
 && ln -s /opt/ray/bin/ray /opt/venv/bin/ray \
 && rm -rf /tmp/build /tmp/*.lock
USER 1000
RUN /opt/ray/bin/python -B -c 'import rl_trainer.remote.on_ray' && ray --version
