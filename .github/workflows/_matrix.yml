# Runs the cells of one platform. Jobs hand wheels and records over as artifacts, so this needs no registry.
# Each step uses exec, because Actions signals only the step's own process when it cancels.
name: Matrix pipeline

on:
  workflow_call:
    inputs:
      platform: { type: string, required: true }
      runner: { type: string, default: linux.rhel96 } # For cells that name no labels.
      sha: { type: string }
      cells: { type: string }
      categories: { type: string }
      tier: { type: string }
      hud: { type: boolean, default: false }

permissions: {}

defaults:
  run:
    shell: bash # On Windows, this is Git's bash.

env:
  TORCHREPRO_UPSTREAM: ${{ vars.TORCHREPRO_UPSTREAM }}
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}
  HUD: ${{ inputs.hud && 'yes' || '' }}

jobs:
  expand:
    # This job needs the platform's file, which a hosted runner has only if it is in the repository.
    runs-on: ${{ startsWith(vars.TORCHREPRO_CONFIG_DIR, '/') && inputs.runner || 'ubuntu-latest' }}
    timeout-minutes: 30
    permissions: &may-read
      contents: read
    outputs:
      sha: ${{ steps.matrix.outputs.sha }}
      builds: ${{ steps.matrix.outputs.builds }}
      tests: ${{ steps.matrix.outputs.tests }}
      reports: ${{ steps.matrix.outputs.reports }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Expand the matrix
        id: matrix
        run: exec scripts/nox -s matrix -- ${SHA:+"--sha=$SHA"} ${CELLS:+"--cells=$CELLS"} ${CATEGORIES:+"--categories=$CATEGORIES"}
        env:
          TORCHREPRO_PLATFORM: ${{ inputs.platform }}
          SHA: ${{ inputs.sha }}
          CELLS: ${{ inputs.cells }}
          CATEGORIES: ${{ inputs.categories }}

  build:
    name: ${{ matrix.job.platform }} build
    needs: expand
    if: needs.expand.outputs.builds
    runs-on: ${{ matrix.job.runner || inputs.runner }}
    timeout-minutes: 960
    permissions: &may-report
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.expand.outputs.builds || '[{}]') }}
    env:
      TORCHREPRO_PLATFORM: ${{ matrix.job.platform }}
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
        run: exec scripts/nox -s build -- "--sha=$SHA" --output wheel
        env:
          CHECK_RUN_ID: ${{ job.check_run_id }}
          SHA: ${{ needs.expand.outputs.sha }}
      - name: Upload the wheel
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: wheel-${{ matrix.job.platform }}
          path: wheel
          overwrite: true
      - name: Remove containers
        id: finish
        if: always()
        run: exec scripts/nox -s finish -- --category build
      - name: Upload the record
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-${{ matrix.job.platform }}--build--${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}
      - name: Report
        if: always() && steps.finish.outputs.paths
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" --category build ${HUD:+--hud}

  test:
    name: ${{ matrix.job.platform }} ${{ matrix.job.category }} ${{ matrix.job.shard }}
    needs: [expand, build]
    # A failed build fails only its own cells, which find no wheel.
    if: ${{ !cancelled() && needs.expand.outputs.tests }}
    runs-on: ${{ matrix.job.runner || inputs.runner }}
    timeout-minutes: 1440
    permissions: *may-read
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.expand.outputs.tests || '[{}]') }}
    env:
      TORCHREPRO_PLATFORM: ${{ matrix.job.platform }}
      CATEGORY: ${{ matrix.job.category }}
      SHARD: ${{ matrix.job.shard }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - *gc
      - name: Download the wheel
        if: matrix.job.build
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: wheel-${{ matrix.job.build }}
          path: wheel
      - name: Install the wheel and test
        run: exec scripts/nox -s build "tests-$CATEGORY" -- "--sha=$SHA" ${BUILT:+--wheel=wheel} "--tier=$TIER" "--shard=$SHARD" --fresh ${ALLOW_SKIP:+--allow-skip}
        env:
          ALLOW_SKIP: ${{ vars.TORCHREPRO_ALLOW_SKIP == 'true' && 'yes' || '' }}
          CHECK_RUN_ID: ${{ job.check_run_id }}
          SHA: ${{ needs.expand.outputs.sha }}
          BUILT: ${{ matrix.job.build }}
          TIER: ${{ inputs.tier || 'nightly' }}
      - name: Remove containers
        id: finish
        if: always()
        run: exec scripts/nox -s finish -- "--category=$CATEGORY" "--shard=$SHARD"
      - name: Upload the record
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-${{ matrix.job.platform }}--${{ matrix.job.category }}--${{ strategy.job-index }}-${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}

  # This runs on the cell's own runners, where its earlier records are.
  report:
    name: ${{ matrix.job.platform }} ${{ matrix.job.category }} report
    needs: [expand, test]
    if: always() && needs.test.result != 'skipped'
    runs-on: ${{ matrix.job.runner || inputs.runner }}
    timeout-minutes: 60
    permissions: *may-report
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.expand.outputs.reports || '[{}]') }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Download the shards' records
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: torchrepro-${{ matrix.job.platform }}--${{ matrix.job.category }}--*
          path: records
      - name: Report
        run: exec scripts/nox -s report -- ./records ${HUD:+--hud}
