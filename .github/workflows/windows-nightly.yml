# Builds and tests the Windows matrix. Off until the variable TORCHREPRO_WINDOWS_PLATFORM names a platform.
name: Windows Nightly

on:
  schedule:
    - cron: "15 9 * * *"
  workflow_dispatch:
    inputs:
      sha:
        description: The pytorch/pytorch commit (empty for the latest nightly)
        type: string
      cells:
        description: Parts of cell names, such as sm89,py313 (empty for all)
        type: string
      categories:
        description: Names with commas, or build-only (empty for all)
        type: string

permissions: {}

jobs:
  windows:
    if: vars.TORCHREPRO_WINDOWS_PLATFORM
    uses: ./.github/workflows/_matrix.yml
    permissions:
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
    with:
      platform: ${{ vars.TORCHREPRO_WINDOWS_PLATFORM }}
      sha: ${{ inputs.sha }}
      cells: ${{ inputs.cells }}
      categories: ${{ inputs.categories }}
      hud: true
