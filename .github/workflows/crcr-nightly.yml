name: RHEL 9.6 Nightly
run-name: "[Nightly] RHEL 9.6 @ ${{ github.event_name == 'schedule' && 'scheduled' || inputs.sha || 'manual' }} [${{ inputs.test_categories || 'all' }}]"

on:
  schedule:
    - cron: "30 8 * * *"
  workflow_dispatch:
    inputs:
      sha:
        description: The pytorch/pytorch commit (empty for the latest nightly)
        type: string
      test_categories:
        description: What to test after the build
        type: choice
        options: [all, cpu, inductor, sgpu, mgpu, build-only]
        default: all

permissions: {}

jobs:
  nightly:
    uses: ./.github/workflows/_nightly.yml
    permissions:
      contents: read
      id-token: write # The HUD knows us by an OIDC token.
    with:
      platform: ${{ vars.TORCHREPRO_PLATFORM || 'cuda' }}
      runner: linux.rhel96
      sha: ${{ inputs.sha }}
      tier: nightly # The platform's nightly_tier.
      categories: ${{ inputs.test_categories || 'all' }}
      hud: true
    secrets:
      RHEL_SUBSCRIPTION_ACTIVATION_KEY: ${{ secrets.RHEL_SUBSCRIPTION_ACTIVATION_KEY }}
      RHEL_SUBSCRIPTION_ORG_ID: ${{ secrets.RHEL_SUBSCRIPTION_ORG_ID }}
      QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
      QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
