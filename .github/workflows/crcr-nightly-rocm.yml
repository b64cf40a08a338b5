name: RHEL 9.6 ROCm Nightly
run-name: "[Nightly] RHEL 9.6 ROCm @ ${{ inputs.sha || 'manual' }} [${{ inputs.test_tier }}, ${{ inputs.test_categories }}]"

on:
  workflow_dispatch:
    inputs:
      sha:
        description: The pytorch/pytorch commit (empty for the latest nightly)
        type: string
      test_tier:
        description: How much to test
        type: choice
        options: [sanity, critical, delta, build-only]
        default: critical
      test_categories:
        description: What to test after the build
        type: choice
        options: [all, inductor, sgpu, mgpu]
        default: all
      no_cache:
        description: Compile from scratch
        type: boolean
        default: true

permissions: {}

jobs:
  nightly:
    uses: ./.github/workflows/_nightly.yml
    permissions:
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
      issues: write # Only the summary job uses it, for TORCHREPRO_FILE_ISSUES.
    with:
      platform: ${{ vars.TORCHREPRO_ROCM_PLATFORM || 'rocm' }}
      runner: linux.rhel96-rocm
      sha: ${{ inputs.sha }}
      tier: ${{ inputs.test_tier }}
      categories: ${{ inputs.test_tier == 'build-only' && 'build-only' || inputs.test_categories }}
      no_cache: ${{ inputs.no_cache }}
      allow_failures: true
      hud: false # Turn it on once the ROCm runner has been validated.
    secrets:
      RHEL_SUBSCRIPTION_ACTIVATION_KEY: ${{ secrets.RHEL_SUBSCRIPTION_ACTIVATION_KEY }}
      RHEL_SUBSCRIPTION_ORG_ID: ${{ secrets.RHEL_SUBSCRIPTION_ORG_ID }}
      QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
      QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      TORCHREPRO_SMTP_PASSWORD: ${{ secrets.TORCHREPRO_SMTP_PASSWORD }}
      TORCHREPRO_WEBHOOK_URL: ${{ secrets.TORCHREPRO_WEBHOOK_URL }}
