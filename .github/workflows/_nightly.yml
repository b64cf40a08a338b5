# The pipeline that the CPU, CUDA and ROCm nightlies share. Jobs hand images, plans and records over through the registry.
# Each step uses exec, because Actions signals only the step's own process when it cancels.
name: Nightly pipeline

on:
  workflow_call:
    inputs:
      platform: { type: string, required: true }
      runner: { type: string, required: true }
      sha: { type: string }
      tier: { type: string }
      categories: { type: string, default: all }
      no_cache: { type: boolean, default: false }
      allow_failures: { type: boolean, default: false }
      hud: { type: boolean, default: false }
      artifact_prefix: { type: string } # For a second call in one workflow run, whose artifacts need other names.
    secrets:
      RHEL_SUBSCRIPTION_ACTIVATION_KEY: { required: false }
      RHEL_SUBSCRIPTION_ORG_ID: { required: false }
      QUAY_USERNAME: { required: false }
      QUAY_PASSWORD: { required: false }
      TORCHREPRO_SMTP_PASSWORD: { required: false }
      TORCHREPRO_WEBHOOK_URL: { required: false }

env:
  TORCHREPRO_PLATFORM: ${{ inputs.platform }}
  TORCHREPRO_REGISTRY: ${{ vars.TORCHREPRO_REGISTRY }}
  TORCHREPRO_UPSTREAM: ${{ vars.TORCHREPRO_UPSTREAM }}
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}
  HUD: ${{ inputs.hud && 'yes' || '' }}
  ALLOW_FAILURES: ${{ inputs.allow_failures && 'yes' || '' }}

jobs:
  build:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 960 # Above the platform's toolchain and build timeouts, so that those report first.
    permissions: &may-report
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
    # Not the image's name: the runner drops an output that holds a secret, such as the registry's user name.
    outputs:
      sha: ${{ steps.build.outputs.sha }}
      digest: ${{ steps.build.outputs.digest }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - &gc
        name: Free disk space
        continue-on-error: true
        run: exec scripts/nox -s gc -- "--older-than=$OLDER_THAN" ${MAX_SIZE:+"--max-size=$MAX_SIZE"}
        env:
          OLDER_THAN: ${{ vars.TORCHREPRO_GC_OLDER_THAN || '14d' }}
          MAX_SIZE: ${{ vars.TORCHREPRO_GC_MAX_SIZE }}
      - name: Build
        id: build
        run: exec scripts/nox -s build -- --push ${SHA:+"--sha=$SHA"} ${NO_CACHE:+--no-cache} ${WHEELS:+--output=wheels}
        env:
          CHECK_RUN_ID: ${{ job.check_run_id }}
          WHEELS: ${{ vars.TORCHREPRO_EXPORT_WHEELS == 'true' && 'yes' || '' }}
          SHA: ${{ inputs.sha }}
          NO_CACHE: ${{ inputs.no_cache && 'yes' || '' }}
          RHEL_SUBSCRIPTION_ACTIVATION_KEY: ${{ secrets.RHEL_SUBSCRIPTION_ACTIVATION_KEY }}
          RHEL_SUBSCRIPTION_ORG_ID: ${{ secrets.RHEL_SUBSCRIPTION_ORG_ID }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Upload the wheels
        if: vars.TORCHREPRO_EXPORT_WHEELS == 'true'
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: ${{ inputs.artifact_prefix }}wheels-${{ github.run_attempt }}
          path: wheels
          retention-days: 14
      - name: Remove containers and push the record
        id: finish
        if: always()
        run: exec scripts/nox -s finish -- --push --category build
        env:
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Upload a copy of the records
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-${{ inputs.artifact_prefix }}build-${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}
      - name: Report
        if: always() && steps.finish.outputs.paths
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" --category build ${HUD:+--hud}
        env:
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}

  determine-tests:
    needs: build
    # The tests need only the image, so they run even if the build could not report to the HUD.
    # If the build passed and gave no digest, this job still runs, so that it fails visibly.
    if: ${{ !cancelled() && inputs.categories != 'build-only' && (needs.build.outputs.digest || needs.build.result == 'success') }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 600
    permissions: &may-read
      contents: read
    outputs:
      plans: ${{ steps.select.outputs.plans }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Determine tests
        id: select
        run: exec scripts/nox -s determine-tests -- --push "--image=@${DIGEST:?was dropped by the runner}" "--categories=$CATEGORIES" ${TIER:+"--tier=$TIER"}
        env:
          DIGEST: ${{ needs.build.outputs.digest }}
          CATEGORIES: ${{ inputs.categories }}
          TIER: ${{ inputs.tier }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Remove containers
        if: always()
        run: exec scripts/nox -s finish -- --category none

  # Each category runs its shards, then reports one result for them all. The next one waits for that, pass or fail.
  cpu-tests:
    needs: determine-tests
    if: ${{ !cancelled() && contains(needs.determine-tests.outputs.plans, '"cpu"') }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions: *may-read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.determine-tests.result == 'success' && needs.determine-tests.outputs.plans || '{}').cpu.shards }}
    env: { CATEGORY: cpu }
    steps: &test
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - *gc
      - name: Test
        run: exec scripts/nox -s "tests-$CATEGORY" -- --push "--plan=$PLAN" "--shard=$SHARD" ${ALLOW_SKIP:+--allow-skip} ${ALLOW_FAILURES:+--allow-failures} ${ALLOW_KNOWN:+--allow-known}
        env:
          ALLOW_KNOWN: ${{ vars.TORCHREPRO_ALLOW_KNOWN == 'true' && 'yes' || '' }}
          ALLOW_SKIP: ${{ vars.TORCHREPRO_ALLOW_SKIP == 'true' && 'yes' || '' }}
          CHECK_RUN_ID: ${{ job.check_run_id }}
          PLAN: ${{ fromJSON(needs.determine-tests.outputs.plans)[env.CATEGORY].id }}
          SHARD: ${{ matrix.shard }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Remove containers and push the record
        id: finish
        if: always()
        run: exec scripts/nox -s finish -- --push "--category=$CATEGORY" "--shard=$SHARD"
        env:
          SHARD: ${{ matrix.shard }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Upload a copy of the records
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-${{ inputs.artifact_prefix }}${{ env.CATEGORY }}-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}

  cpu-report:
    needs: cpu-tests
    if: always() && needs.cpu-tests.result != 'skipped'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    permissions: *may-report
    env: { CATEGORY: cpu }
    steps: &report # A cancelled job is reported too.
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        if: always()
        with:
          persist-credentials: false
      - name: Report
        if: always()
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" "--category=$CATEGORY" ${HUD:+--hud} ${ALLOW_FAILURES:+--allow-failures}
        env:
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}

  inductor-tests:
    needs: [determine-tests, cpu-report]
    if: ${{ !cancelled() && contains(needs.determine-tests.outputs.plans, '"inductor"') }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions: *may-read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.determine-tests.result == 'success' && needs.determine-tests.outputs.plans || '{}').inductor.shards }}
    env: { CATEGORY: inductor }
    steps: *test

  inductor-report:
    needs: inductor-tests
    if: always() && needs.inductor-tests.result != 'skipped'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    permissions: *may-report
    env: { CATEGORY: inductor }
    steps: *report

  sgpu-tests:
    needs: [determine-tests, inductor-report]
    if: ${{ !cancelled() && contains(needs.determine-tests.outputs.plans, '"sgpu"') }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions: *may-read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.determine-tests.result == 'success' && needs.determine-tests.outputs.plans || '{}').sgpu.shards }}
    env: { CATEGORY: sgpu }
    steps: *test

  sgpu-report:
    needs: sgpu-tests
    if: always() && needs.sgpu-tests.result != 'skipped'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    permissions: *may-report
    env: { CATEGORY: sgpu }
    steps: *report

  mgpu-tests:
    needs: [determine-tests, sgpu-report]
    if: ${{ !cancelled() && contains(needs.determine-tests.outputs.plans, '"mgpu"') }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions: *may-read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.determine-tests.result == 'success' && needs.determine-tests.outputs.plans || '{}').mgpu.shards }}
    env: { CATEGORY: mgpu }
    steps: *test

  mgpu-report:
    needs: mgpu-tests
    if: always() && needs.mgpu-tests.result != 'skipped'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    permissions: *may-report
    env: { CATEGORY: mgpu }
    steps: *report

  # This runs after every report, so that the HUD never waits for it. It also takes a night that did not compile.
  investigate:
    needs: [build, determine-tests, cpu-report, inductor-report, sgpu-report, mgpu-report]
    if: ${{ !cancelled() && vars.TORCHREPRO_INVESTIGATE == 'true' && (needs.determine-tests.result == 'success' || needs.build.result == 'failure') }}
    continue-on-error: true # It explains the night's conclusion, and never changes it.
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions: *may-read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Investigate
        continue-on-error: true
        run: exec scripts/nox -s investigate -- "actions-$GITHUB_RUN_ID" --push "--max-time=$MAX_TIME"
        env:
          MAX_TIME: ${{ vars.TORCHREPRO_INVESTIGATE_TIME || '4h' }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Remove containers
        if: always()
        run: exec scripts/nox -s finish -- --category none

  # The whole night in one report. It fails if a job that was planned never ran.
  # It has the caller's permissions, since a caller that files no issues need not grant `issues: write`.
  summary: # zizmor: ignore[excessive-permissions]
    needs: [build, determine-tests, cpu-report, inductor-report, sgpu-report, mgpu-report, investigate]
    if: ${{ !cancelled() }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Report and notify
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" ${NOTIFY_ON:+"--notify-on=$NOTIFY_ON"} ${EMAIL:+"--notify-email=$EMAIL"} ${TORCHREPRO_WEBHOOK_URL:+--notify-webhook} ${WEBHOOK_FORMAT:+"--webhook-format=$WEBHOOK_FORMAT"} ${ISSUES:+"--file-issues=$ISSUES"} ${ALLOW_FAILURES:+--allow-failures}
        env:
          NOTIFY_ON: ${{ (vars.TORCHREPRO_NOTIFY_EMAIL || secrets.TORCHREPRO_WEBHOOK_URL) && (vars.TORCHREPRO_NOTIFY_ON || 'new-failures') || '' }}
          ISSUES: ${{ vars.TORCHREPRO_FILE_ISSUES == 'true' && github.repository || '' }}
          GITHUB_TOKEN: ${{ github.token }}
          EMAIL: ${{ vars.TORCHREPRO_NOTIFY_EMAIL }}
          WEBHOOK_FORMAT: ${{ secrets.TORCHREPRO_WEBHOOK_URL && vars.TORCHREPRO_WEBHOOK_FORMAT || '' }}
          TORCHREPRO_WEBHOOK_URL: ${{ secrets.TORCHREPRO_WEBHOOK_URL }}
          TORCHREPRO_SMTP_SERVER: ${{ vars.TORCHREPRO_SMTP_SERVER }}
          TORCHREPRO_SMTP_SENDER: ${{ vars.TORCHREPRO_SMTP_SENDER }}
          TORCHREPRO_SMTP_USERNAME: ${{ vars.TORCHREPRO_SMTP_USERNAME }}
          TORCHREPRO_SMTP_PASSWORD: ${{ secrets.TORCHREPRO_SMTP_PASSWORD }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Bring the registry's index up to date
        if: always()
        continue-on-error: true
        run: exec scripts/nox -s finish -- --push
        env:
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
