# Runs one category of any suite, on packages or libraries that an Actions run has built.
name: Suite

on:
  workflow_call:
    inputs:
      platform: { type: string, required: true }
      suite: { type: string, required: true }
      category: { type: string, required: true }
      runner: { type: string, required: true }
      artifact_run_id: { type: string }
      tier: { type: string, default: critical }
      notify_email: { type: string }
      notify_webhook: { type: boolean, default: false }
    secrets:
      QUAY_USERNAME: { required: false }
      QUAY_PASSWORD: { required: false }
      TORCHREPRO_SMTP_PASSWORD: { required: false }
      TORCHREPRO_WEBHOOK_URL: { required: false }

permissions: {}

env:
  TORCHREPRO_PLATFORM: ${{ inputs.platform }}
  TORCHREPRO_REGISTRY: ${{ vars.TORCHREPRO_REGISTRY }}
  TORCHREPRO_UPSTREAM: ${{ vars.TORCHREPRO_UPSTREAM }}
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  SUITE: ${{ inputs.suite }}

jobs:
  test:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions:
      contents: read
      actions: read # To download another run's artifacts.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          # A caller in another repository sets these variables to this one.
          repository: ${{ vars.TORCHREPRO_REPOSITORY || github.repository }}
          ref: ${{ vars.TORCHREPRO_REF }}
          persist-credentials: false
      - name: Free disk space
        continue-on-error: true
        run: exec scripts/nox -s gc -- "--older-than=$OLDER_THAN" ${MAX_SIZE:+"--max-size=$MAX_SIZE"}
        env:
          OLDER_THAN: ${{ vars.TORCHREPRO_GC_OLDER_THAN || '14d' }}
          MAX_SIZE: ${{ vars.TORCHREPRO_GC_MAX_SIZE }}
      - name: Install PyTorch and test
        run: exec scripts/nox -s nightly -- "--suite=$SUITE" "--categories=$CATEGORY" "--tier=$TIER" "--artifact-run=$RUN"
        env:
          CATEGORY: ${{ inputs.category }}
          TIER: ${{ inputs.tier }}
          RUN: ${{ inputs.artifact_run_id || github.run_id }}
          GITHUB_TOKEN: ${{ github.token }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Remove containers and push the records
        id: finish
        if: always()
        run: exec scripts/nox -s finish -- ${TORCHREPRO_REGISTRY:+--push}
        env:
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Upload a copy of the records
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-${{ inputs.suite }}-${{ inputs.category }}-${{ inputs.runner }}-${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}
      - name: Report
        if: always() && steps.finish.outputs.paths
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" "--suite=$SUITE" ${EMAIL:+"--notify-email=$EMAIL"} ${WEBHOOK:+--notify-webhook}
        env:
          EMAIL: ${{ inputs.notify_email }}
          WEBHOOK: ${{ inputs.notify_webhook && 'yes' || '' }}
          TORCHREPRO_WEBHOOK_URL: ${{ secrets.TORCHREPRO_WEBHOOK_URL }}
          TORCHREPRO_SMTP_SERVER: ${{ vars.TORCHREPRO_SMTP_SERVER }}
          TORCHREPRO_SMTP_SENDER: ${{ vars.TORCHREPRO_SMTP_SENDER }}
          TORCHREPRO_SMTP_USERNAME: ${{ vars.TORCHREPRO_SMTP_USERNAME }}
          TORCHREPRO_SMTP_PASSWORD: ${{ secrets.TORCHREPRO_SMTP_PASSWORD }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
