name: RHEL 9.6 Nightly
run-name: "[Nightly] RHEL 9.6 @ ${{ github.event_name == 'schedule' && 'scheduled' || inputs.sha || 'manual' }} [${{ inputs.run_scope || 'all' }}, ${{ inputs.test_categories || 'all' }}]"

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
      run_scope:
        description: Which lanes to run. The CPU lane needs the variable TORCHREPRO_CPU_LANE
        type: choice
        options: [all, cpu, cuda, cpu-build-only, cuda-build-only]
        default: all
      no_cache:
        description: Compile from scratch, as the schedule does
        type: boolean
        default: false
      forward_to_hud:
        description: Send the results to the HUD
        type: boolean
        default: true

permissions: {}

# The schedule has no inputs, so each expression reads an empty one as "all".
# Where both lanes run, the CPU lane takes the category cpu from the CUDA lane.
jobs:
  nightly:
    if: >-
      ${{ startsWith(inputs.run_scope, 'cuda') || (!startsWith(inputs.run_scope, 'cpu')
      && !(vars.TORCHREPRO_CPU_LANE == 'true' && inputs.test_categories == 'cpu')) }}
    uses: ./.github/workflows/_nightly.yml
    permissions: &permissions
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
      issues: write # Only the summary job uses it, for TORCHREPRO_FILE_ISSUES.
    with:
      platform: ${{ vars.TORCHREPRO_PLATFORM || 'cuda' }}
      runner: linux.rhel96
      sha: ${{ inputs.sha }}
      tier: nightly # The platform's nightly_tier.
      categories: >-
        ${{ (inputs.run_scope == 'cuda-build-only' && 'build-only')
        || (inputs.test_categories != 'all' && inputs.test_categories)
        || (vars.TORCHREPRO_CPU_LANE == 'true' && 'inductor,sgpu,mgpu') || 'all' }}
      no_cache: ${{ github.event_name == 'schedule' || inputs.no_cache }}
      hud: ${{ github.event_name == 'schedule' || inputs.forward_to_hud }}
    secrets: &secrets
      RHEL_SUBSCRIPTION_ACTIVATION_KEY: ${{ secrets.RHEL_SUBSCRIPTION_ACTIVATION_KEY }}
      RHEL_SUBSCRIPTION_ORG_ID: ${{ secrets.RHEL_SUBSCRIPTION_ORG_ID }}
      QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
      QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      TORCHREPRO_SMTP_PASSWORD: ${{ secrets.TORCHREPRO_SMTP_PASSWORD }}
      TORCHREPRO_WEBHOOK_URL: ${{ secrets.TORCHREPRO_WEBHOOK_URL }}

  cpu-lane:
    if: >-
      ${{ vars.TORCHREPRO_CPU_LANE == 'true' && !endsWith(inputs.test_categories, 'gpu')
      && (startsWith(inputs.run_scope, 'cpu') || (!startsWith(inputs.run_scope, 'cuda')
      && contains(fromJSON('["all", "cpu", "build-only"]'), inputs.test_categories || 'all'))) }}
    uses: ./.github/workflows/_nightly.yml
    permissions: *permissions
    with:
      platform: ${{ vars.TORCHREPRO_CPU_PLATFORM || 'cpu' }}
      runner: linux.rhel96-cpu
      sha: ${{ inputs.sha }}
      tier: nightly
      categories: >-
        ${{ (inputs.run_scope == 'cpu-build-only' && 'build-only')
        || (inputs.test_categories != 'all' && inputs.test_categories) || 'cpu' }}
      no_cache: ${{ github.event_name == 'schedule' || inputs.no_cache }}
      hud: ${{ github.event_name == 'schedule' || inputs.forward_to_hud }}
      artifact_prefix: cpu-lane-
    secrets: *secrets

  cpu-lane-is-off:
    if: vars.TORCHREPRO_CPU_LANE != 'true' && startsWith(inputs.run_scope, 'cpu')
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions: {}
    steps:
      - name: Say so
        run: |
          echo "::error::The CPU lane is off. Register a runner as linux.rhel96-cpu, and set TORCHREPRO_CPU_LANE to true."
          exit 1

  cpu-lane-has-no-gpu:
    if: startsWith(inputs.run_scope, 'cpu') && endsWith(inputs.test_categories, 'gpu')
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions: {}
    steps:
      - name: Say so
        run: |
          echo "::error::The CPU lane cannot run GPU tests. Choose the scope cuda, or another category."
          exit 1
