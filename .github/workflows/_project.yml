# Tests the calling repository on last night's wheel, investigates a red night, and keeps an issue for each culprit.
# Records go from night to night in the Actions cache, and images are made again from the wheels, so it needs no registry.
# Each step uses exec, because Actions signals only the step's own process when it cancels.
name: Project

on:
  workflow_call:
    inputs:
      platform: { type: string, default: cpu-wheel }
      runner: { type: string, default: ubuntu-24.04 }
      category: { type: string } # By default cpu, or sgpu on a platform for GPUs.
      investigate_time: { type: string, default: 2h }
      config_dir: { type: string } # A folder of the calling repository.

permissions: {}

jobs:
  test:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440 # GitHub's own runners stop after six hours.
    permissions:
      contents: read
      issues: write # One for each culprit.
    # Of two runs at once, the later one's cache would lack the other's records.
    concurrency: torchrepro--${{ inputs.platform }}--${{ inputs.category }}--${{ github.ref }}
    defaults:
      run:
        working-directory: torchrepro
    env:
      TORCHREPRO_HOME: ${{ github.workspace }}/state
      TORCHREPRO_PLATFORM: ${{ inputs.platform }}
      TORCHREPRO_REGISTRY: none
      TORCHREPRO_CONFIG_DIR: ${{ inputs.config_dir && format('{0}/project/{1}', github.workspace, inputs.config_dir) || '' }}
      RECORDS: torchrepro--${{ inputs.platform }}--${{ inputs.category }}--
      # Records and issues name the project by its address, so that their commands work on any machine.
      # Here git reads the checkout in its place, so that a private repository needs no token.
      PROJECT: ${{ github.server_url }}/${{ github.repository }}.git#${{ github.sha }}
      GIT_CONFIG_PARAMETERS: "'url.${{ github.workspace }}/project.insteadOf=${{ github.server_url }}/${{ github.repository }}.git'"
    steps:
      - name: Check out torchrepro
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          # Where this file came from. The variables are for a server whose jobs do not know that.
          repository: ${{ job.workflow_repository || vars.TORCHREPRO_REPOSITORY }}
          ref: ${{ job.workflow_sha || vars.TORCHREPRO_REF }}
          path: torchrepro
          persist-credentials: false
      - name: Check out the project
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          path: project
          fetch-depth: 0 # Its history is searched.
          persist-credentials: false
      - name: Restore the earlier nights
        uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: &records |
            state/runs
            state/answers
          # A cache cannot be changed, so each night saves its own, and the next takes the newest.
          key: &tonight ${{ env.RECORDS }}${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: ${{ env.RECORDS }}
      - name: Drop old records, and free disk space
        continue-on-error: true
        run: exec scripts/nox -s gc -- --results "--older-than=$OLDER_THAN"
        env:
          OLDER_THAN: ${{ vars.TORCHREPRO_GC_OLDER_THAN || '30d' }}
      # Its exit code is that of the tests, whatever the investigation finds.
      - name: Test, and investigate what is new
        run: exec scripts/nox -s nightly -- "--project=$PROJECT" ${CATEGORY:+"--categories=$CATEGORY"} --investigate "--max-time=$MAX_TIME"
        env:
          CATEGORY: ${{ inputs.category }}
          MAX_TIME: ${{ inputs.investigate_time }}
      - name: Remove containers
        id: finish
        if: always()
        run: exec scripts/nox -s finish
      - name: Save the records for the next night
        if: always() && steps.finish.outputs.paths
        uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
        with:
          path: *records
          key: *tonight
      - name: Report, and update the issues
        if: always() && steps.finish.outputs.paths
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" "--project=$PROJECT" ${ISSUES:+"--file-issues=$ISSUES"}
        env:
          # A run of another branch must not close the issue of a break that the default branch still has.
          ISSUES: ${{ (github.event_name == 'schedule' || github.ref == format('refs/heads/{0}', github.event.repository.default_branch)) && github.repository || '' }}
          GITHUB_TOKEN: ${{ github.token }}
      - name: Upload a copy of the records
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: ${{ env.RECORDS }}${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}
