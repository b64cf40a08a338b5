"""The results relay, an AWS Lambda through which a partner repository reports its results to ours.

A partner's job posts a result with its OIDC token. The relay checks the token and the allowlist, and starts the
workflow results-relay-receiver.yml, which runs the `receive` command.

It is deployed alone, so it imports nothing else of torchrepro.
"""
