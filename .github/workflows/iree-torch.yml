name: IREE torch tests

on:
  workflow_call:
    inputs:
      artifact_run_id: { type: string, description: The run that built IREE's packages (empty for this one) }
    secrets:
      QUAY_USERNAME: { required: false }
      QUAY_PASSWORD: { required: false }
  workflow_dispatch:
    inputs:
      artifact_run_id: { type: string, required: true, description: The id or URL of the run that built IREE's packages }

permissions: {}

jobs:
  test:
    name: ${{ matrix.suite }} ${{ matrix.target.category }}
    strategy:
      fail-fast: false
      matrix:
        suite: [iree-torch-ops, iree-torch-models]
        target:
          - { category: cpu, platform: cpu-wheel, runner: linux.rhel96 }
          - { category: gfx942, platform: rocm-wheel, runner: linux.rhel96-rocm }
    uses: ./.github/workflows/_suite.yml
    permissions:
      contents: read
      actions: read # To download another run's artifacts.
    with:
      suite: ${{ matrix.suite }}
      platform: ${{ matrix.target.platform }}
      category: ${{ matrix.target.category }}
      runner: ${{ matrix.target.runner }}
      artifact_run_id: ${{ inputs.artifact_run_id }}
    secrets:
      QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
      QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
