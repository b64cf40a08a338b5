# Repositories that may post to the results relay. docs/relay.md lists the keys.
allowed_repos:
  # An example: no GitHub owner can have this name.
  - repo: example.invalid/pytorch-backend
    forward_to_hud: false
    refs: [refs/heads/main]
    workflows: [nightly.yml]
