# Benchmarks main, adds the results to the branch benchmark-results, and publishes the manual and the dashboard.
# The CPU targets run on a hosted runner. The repository variable RECIPE_BENCH_RUNNERS, a JSON list of labels
# such as ["ubuntu-24.04", "h100x1"], adds self-hosted ones. No pull request starts this.
name: Dashboard

on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      accept:
        description: Make these figures the new baselines
        type: boolean

permissions:
  contents: read

concurrency:
  group: dashboard

jobs:
  measure:
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.RECIPE_BENCH_RUNNERS || '["ubuntu-24.04"]') }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - if: runner.environment == 'github-hosted'
        run: ci/hosted-runner
      - run: ci/results fetch
        env:
          GH_TOKEN: ${{ github.token }}
      - run: hatch run recipe bench --target "$TARGET" ${ACCEPT:+--accept}
        env:
          TARGET: ${{ runner.environment == 'github-hosted' && 'cpu' || matrix.runner }}
          ACCEPT: ${{ inputs.accept && 'yes' || '' }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      # A regression fails the job, and its result is kept all the same.
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: results-${{ matrix.runner }}
          path: benchmarks/results
          overwrite: true

  build:
    needs: measure
    if: ${{ !cancelled() && github.ref == 'refs/heads/main' }}
    runs-on: ubuntu-24.04
    permissions:
      actions: read
      contents: write
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: |
          gh run download "$GITHUB_RUN_ID" --pattern 'results-*' --dir "$RUNNER_TEMP/results"
          for runner in "$RUNNER_TEMP"/results/*; do cp "$runner"/*.jsonl benchmarks/results; done
          ci/results push
          ci/results fetch
        env:
          GH_TOKEN: ${{ github.token }}
      # A repository has one site, so it holds the manual too. Building the manual empties the folder.
      - run: hatch run docs:build
      - run: hatch run recipe dashboard --output site/dashboard
      - uses: actions/upload-pages-artifact@7b1f4a764d45c48632c6b24a0339c27f5614fb0b # v4.0.0
        with:
          path: site

  publish:
    needs: build
    if: ${{ !cancelled() && needs.build.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions:
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@d6db90164ac5ed86f2b6aed7e0febac5b3c0c03e # v4.0.5
