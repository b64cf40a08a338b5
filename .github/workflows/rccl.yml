name: RCCL under PyTorch's c10d tests

on:
  workflow_call:
    inputs:
      artifact_run_id: { type: string, description: The run that built RCCL (empty for this one) }
      test_scope: { type: string, default: smoke }
      test_runs_on: { type: string, default: linux.rhel96-rocm }
      notify_email: { type: string }
      # A switch, because an input shows in the log and the URL is a secret.
      notify_webhook: { type: boolean, default: false }
    secrets:
      QUAY_USERNAME: { required: false }
      QUAY_PASSWORD: { required: false }
      TORCHREPRO_SMTP_PASSWORD: { required: false }
      TORCHREPRO_WEBHOOK_URL: { required: false }
  workflow_dispatch:
    inputs:
      artifact_run_id: { type: string, required: true, description: The id or URL of the run that built RCCL }
      test_scope: { type: choice, options: [smoke, all], default: smoke, description: How much to test }
      test_runs_on: { type: string, default: linux.rhel96-rocm, description: A runner with two or more AMD GPUs }
      notify_email: { type: string, description: Mail the result here }
      notify_webhook: { type: boolean, default: false, description: Post the result to TORCHREPRO_WEBHOOK_URL }

permissions: {}

jobs:
  test:
    uses: ./.github/workflows/_suite.yml
    permissions:
      contents: read
      actions: read # To download another run's artifacts.
    with:
      platform: rocm-wheel
      suite: rccl
      category: mgpu
      runner: ${{ inputs.test_runs_on }}
      tier: ${{ inputs.test_scope }}
      artifact_run_id: ${{ inputs.artifact_run_id }}
      notify_email: ${{ inputs.notify_email }}
      notify_webhook: ${{ inputs.notify_webhook }}
    secrets:
      QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
      QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      TORCHREPRO_SMTP_PASSWORD: ${{ secrets.TORCHREPRO_SMTP_PASSWORD }}
      TORCHREPRO_WEBHOOK_URL: ${{ secrets.TORCHREPRO_WEBHOOK_URL }}
