name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    # The tests want Debian's packages, and make namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: runner.arch == 'X64'
        run: rustup component add rustfmt clippy && .ci/run
      # Without CI, the cases that need x86-64 may skip.
      - if: runner.arch == 'ARM64'
        run: env -u CI scripts/test --lib && env -u CI scripts/test 'cases::'

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: ./
      - run: softhca doctor
