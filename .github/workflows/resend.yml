# Sends a stored result to the HUD again. This is a workflow because only a workflow can get the HUD's token.
name: Send a result to the HUD again

on:
  workflow_dispatch:
    inputs:
      run:
        description: A run id, actions-<workflow run id>, or a commit
        type: string
        required: true
      correct:
        description: Take the place of a wrong result that the HUD already has
        type: boolean
        default: false
      platform:
        description: The lane's platform, such as cpu (empty for the CUDA lane)
        type: string

permissions: {}

env:
  TORCHREPRO_PLATFORM: ${{ inputs.platform || vars.TORCHREPRO_PLATFORM || 'cuda' }}
  TORCHREPRO_REGISTRY: ${{ vars.TORCHREPRO_REGISTRY }}
  TORCHREPRO_UPSTREAM: ${{ vars.TORCHREPRO_UPSTREAM }}
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}

jobs:
  resend:
    runs-on: linux.rhel96
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Report
        run: exec scripts/nox -s report -- --hud ${CORRECT:+--correct} -- "$RUN"
        env:
          CHECK_RUN_ID: ${{ job.check_run_id }}
          CORRECT: ${{ inputs.correct && 'yes' || '' }}
          RUN: ${{ inputs.run }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
