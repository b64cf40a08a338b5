# Tests last night's published wheels. Each job is off until its variable names a platform.
name: Wheel Nightly

on:
  schedule:
    - cron: "15 17 * * *" # The wheels come out hours after their commit.
  workflow_dispatch:
    inputs:
      sha:
        description: The source commit of a nightly (empty for the latest)
        type: string

permissions: {}

jobs:
  linux:
    if: vars.TORCHREPRO_WHEEL_PLATFORM
    uses: ./.github/workflows/_matrix.yml
    permissions: &may-report
      contents: read
      id-token: write # The called workflow asks for it, for the HUD.
    with:
      platform: ${{ vars.TORCHREPRO_WHEEL_PLATFORM }}
      runner: ${{ vars.TORCHREPRO_WHEEL_RUNNER || 'linux.rhel96' }}
      sha: ${{ inputs.sha }}

  windows:
    if: vars.TORCHREPRO_WINDOWS_WHEEL_PLATFORM
    uses: ./.github/workflows/_matrix.yml
    permissions: *may-report
    with:
      platform: ${{ vars.TORCHREPRO_WINDOWS_WHEEL_PLATFORM }}
      sha: ${{ inputs.sha }}
