name: Results relay receiver

on:
  repository_dispatch:
    types: [external-ci-result]

permissions: {}

env:
  CRCR_CALLBACK_URL: ${{ vars.CRCR_CALLBACK_URL }}

jobs:
  receive:
    # A hosted runner, so that partners neither wait for the GPU machines nor hold them up.
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
      id-token: write # The HUD authenticates us by an OIDC token.
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Receive
        # The folder may be one that only our own runners have.
        run: |
          if [ -d "$CONFIG_DIR" ]; then export TORCHREPRO_CONFIG_DIR="$CONFIG_DIR"; fi
          exec scripts/nox -s receive
        env:
          CONFIG_DIR: ${{ vars.TORCHREPRO_CONFIG_DIR }}
