name: Set up
description: Install Hatch and uv
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/tools"
        "$RUNNER_TEMP/tools/bin/pip" install --quiet hatch uv
        echo "$RUNNER_TEMP/tools/bin" >> "$GITHUB_PATH"
