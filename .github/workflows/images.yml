name: Images

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch: # Takes every image. Those that the registry has are not built again.

permissions:
  contents: read

jobs:
  affected:
    runs-on: ubuntu-24.04
    outputs:
      images: ${{ steps.matrix.outputs.images }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/setup
      - id: matrix
        run: hatch run ci/matrix --since "$SINCE" >> "$GITHUB_OUTPUT"
        env:
          SINCE: ${{ github.event.pull_request.base.sha || github.event.before }}

  build:
    needs: affected
    if: github.event_name == 'pull_request' && needs.affected.outputs.images != '[]'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        image: ${{ fromJSON(needs.affected.outputs.images) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: ci/hosted-runner
      - run: hatch run recipe image build "$IMAGE"
        env:
          IMAGE: ${{ matrix.image }}

  push:
    needs: affected
    if: github.event_name != 'pull_request' && needs.affected.outputs.images != '[]'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        image: ${{ fromJSON(needs.affected.outputs.images) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: ci/hosted-runner
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: hatch run recipe image push "$IMAGE" --registry "ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_STEP_SUMMARY"
        env:
          IMAGE: ${{ matrix.image }}
