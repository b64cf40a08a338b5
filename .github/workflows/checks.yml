# This repository's own checks. They run a contributor's code, so they stay off the self-hosted runners.
name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions: {}

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # The compatibility tests install the released commit.
      - name: Install micromamba
        run: conda create --yes --prefix "$RUNNER_TEMP/mamba" --override-channels --channel conda-forge micromamba=2.9.0
      - name: Lint and test
        # Root installs the packages, and writes the stand-in GPUs to /var/run/cdi.
        run: exec sudo env "PATH=$PATH:$RUNNER_TEMP/mamba/bin" PULL_BASE_IMAGE=1 .ci/run
