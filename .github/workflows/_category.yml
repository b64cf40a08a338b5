# One category of the nightly pipeline: its shards, then one result for all of them.
name: Test category

on:
  workflow_call:
    inputs:
      category: { type: string, required: true }
      plan: { type: string, required: true, description: "From determine-tests: its id and shards, as JSON" }
      platform: { type: string, required: true }
      runner: { type: string, required: true }
      allow_failures: { type: boolean, required: true }
      hud: { type: boolean, required: true }
    secrets:
      QUAY_USERNAME: { required: false }
      QUAY_PASSWORD: { required: false }

permissions: {}

env:
  TORCHREPRO_PLATFORM: ${{ inputs.platform }}
  TORCHREPRO_REGISTRY: ${{ vars.TORCHREPRO_REGISTRY }}
  TORCHREPRO_UPSTREAM: ${{ vars.TORCHREPRO_UPSTREAM }}
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}
  CATEGORY: ${{ inputs.category }}
  ALLOW_FAILURES: ${{ inputs.allow_failures && 'yes' || '' }}

jobs:
  test:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 1440
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(inputs.plan).shards }}
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Test
        run: exec scripts/nox -s "tests-$CATEGORY" -- --push "--plan=$PLAN" "--shard=$SHARD" --allow-skip ${ALLOW_FAILURES:+--allow-failures}
        env:
          PLAN: ${{ fromJSON(inputs.plan).id }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Remove containers and push the record
        id: finish
        if: always()
        run: exec scripts/nox -s finish -- --push "--category=$CATEGORY" "--shard=$SHARD"
        env:
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
      - name: Upload a copy of the records
        if: always() && steps.finish.outputs.paths
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: torchrepro-${{ inputs.category }}-${{ strategy.job-index }}-${{ github.run_attempt }}
          path: ${{ steps.finish.outputs.paths }}

  report:
    needs: test
    if: always()
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # The HUD knows us by an OIDC token.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Report
        run: exec scripts/nox -s report -- "actions-$GITHUB_RUN_ID" "--category=$CATEGORY" ${HUD:+--hud} ${ALLOW_FAILURES:+--allow-failures}
        env:
          HUD: ${{ inputs.hud && 'yes' || '' }}
          QUAY_USERNAME: ${{ secrets.QUAY_USERNAME }}
          QUAY_PASSWORD: ${{ secrets.QUAY_PASSWORD }}
