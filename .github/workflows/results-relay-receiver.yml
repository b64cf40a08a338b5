name: Results relay receiver

on:
  repository_dispatch:
    types: [external-ci-result]

permissions: {}

env:
  TORCHREPRO_CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}

jobs:
  receive:
    # A hosted runner, so that partners neither wait for the GPU machines nor hold them up.
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
      id-token: write # The HUD knows us by an OIDC token.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Receive
        run: exec scripts/nox -s receive
