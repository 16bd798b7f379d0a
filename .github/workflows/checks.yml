name: Checks

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency:
  group: checks-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ github.event_name == 'schedule' && 360 || 90 }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: mamba-org/setup-micromamba@d7c9bd84e824b79d2af72a2d4196c7f4300d3476
      - run: ci/hosted-runner --for-tests
      # The tests make network namespaces and start a Docker engine, and both need root.
      - run: sudo --preserve-env env "PATH=$PATH" "$SCRIPT"
        env:
          SCRIPT: ${{ github.event_name == 'schedule' && 'ci/full' || '.ci/run' }}
