name: Install checks

on: workflow_dispatch

permissions:
  contents: read

jobs:
  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip's own clone of a git URL can fail on a shallow source
      - uses: ./.github/actions/prepare
      - run: .ci/install-checks
