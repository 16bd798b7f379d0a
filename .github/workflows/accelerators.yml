# Trains the affected targets on self-hosted runners. A runner's label is its hardware, such as h100x8, and the
# repository variable RECIPE_RUNNERS lists those labels. No pull request starts this, as it would run a
# stranger's code on those machines. RECIPE_GPU_RUNNER names one label with a GPU, on which ci/gpu runs.
# A runner needs Docker. The terminal recipe trains outside it, and needs bubblewrap and user namespaces there.
# A target is left out, with a warning, if the repository lacks a secret that it needs.
name: Accelerators

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      since:
        description: Take only the targets that changed since this commit
        required: false

permissions:
  contents: read

jobs:
  affected:
    if: vars.RECIPE_RUNNERS != ''
    runs-on: ubuntu-24.04
    outputs:
      targets: ${{ steps.matrix.outputs.targets }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/setup
      - id: matrix
        run: hatch run ci/matrix --since "$SINCE" --runners "$RUNNERS" --secrets "$SECRETS" >> "$GITHUB_OUTPUT"
        env:
          SINCE: ${{ inputs.since || github.event.before }}
          RUNNERS: ${{ vars.RECIPE_RUNNERS }}
          SECRETS: ${{ secrets.HF_TOKEN != '' && 'HF_TOKEN' || '' }} ${{ secrets.GOOGLE_API_KEY != '' && 'GOOGLE_API_KEY' || '' }}

  gpu:
    if: vars.RECIPE_GPU_RUNNER != ''
    runs-on: [self-hosted, "${{ vars.RECIPE_GPU_RUNNER }}"]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: hatch run ci/gpu local --output runs/gpu/gpu-results.json
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: gpu-results
          path: runs/gpu

  train:
    needs: affected
    if: needs.affected.outputs.targets != '[]'
    runs-on: [self-hosted, "${{ matrix.hardware }}"]
    timeout-minutes: 1440
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.affected.outputs.targets) }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: hatch run recipe "$RECIPE" --target "$TARGET" --on "$LAUNCHER" --output runs/ci
        env:
          RECIPE: ${{ matrix.recipe }}
          TARGET: ${{ matrix.target }}
          LAUNCHER: ${{ matrix.launcher }}
          RECIPE_REGISTRY: ${{ vars.RECIPE_REGISTRY }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          GOOGLE_API_KEY: ${{ secrets.GOOGLE_API_KEY }}
      # A run outlives a job that is killed.
      - if: cancelled()
        run: hatch run recipe cancel runs/ci --yes
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: ${{ matrix.recipe }}-${{ matrix.target }}
          path: |
            runs/ci/*.json
            runs/ci/*.jsonl
            runs/ci/train.log
