# Builds and checks pull requests of pytorch/pytorch. Off until the variable TORCHREPRO_PULL_REQUESTS is "true".
# No step has a secret, and --untrusted keeps the pull request's code away from the nightly's caches and tags.
name: RHEL 9.6 Pull Request
run-name: "[PR ${{ github.event.client_payload.payload.pull_request.number }}] RHEL 9.6 (${{ github.event.client_payload.payload.action }})"

on:
  repository_dispatch:
    types: [pull_request]

permissions: {}

# A new commit cancels the run of the last one. Closing the pull request does too, and runs no job itself.
concurrency:
  group: pull-request-${{ github.event.client_payload.payload.pull_request.number }}
  cancel-in-progress: true

env:
  TORCHREPRO_PLATFORM: ${{ vars.TORCHREPRO_PLATFORM || 'cuda' }}
  TORCHREPRO_REGISTRY: ${{ vars.TORCHREPRO_REGISTRY }}
  TORCHREPRO_UPSTREAM: ${{ vars.TORCHREPRO_UPSTREAM }}
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}

jobs:
  build-and-sanity:
    if: vars.TORCHREPRO_PULL_REQUESTS == 'true' && github.event.client_payload.payload.action != 'closed'
    runs-on: linux.rhel96
    timeout-minutes: 350 # The HUD gives up on a job after six hours.
    permissions:
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Tell the HUD that the job has started
        run: exec scripts/nox -s announce
        env:
          CHECK_RUN_ID: ${{ job.check_run_id }}
      - name: Free disk space
        continue-on-error: true
        run: exec scripts/nox -s gc -- "--older-than=$OLDER_THAN" ${MAX_SIZE:+"--max-size=$MAX_SIZE"}
        env:
          OLDER_THAN: ${{ vars.TORCHREPRO_GC_OLDER_THAN || '14d' }}
          MAX_SIZE: ${{ vars.TORCHREPRO_GC_MAX_SIZE }}
      - name: Build and check
        if: ${{ !cancelled() }}
        run: exec scripts/nox -s build sanity -- --untrusted "--sha=$SHA"
        env:
          SHA: ${{ github.event.client_payload.payload.pull_request.head.sha }}
      - name: Remove containers
        id: finish
        if: always()
        run: exec scripts/nox -s finish
      - name: Upload a copy of the records
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-pull-request-${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}
      - name: Report
        if: always()
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" --registry none --hud
        env:
          CHECK_RUN_ID: ${{ job.check_run_id }}
