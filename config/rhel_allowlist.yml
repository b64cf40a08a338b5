# Repositories that may post to the results relay.
# An entry is `owner/repo`, whose results are shown and never forwarded, or has the keys below.
# Without `refs` or `workflows`, any branch or workflow may post. A change takes up to 15 minutes to apply.
# Remove a partner whose repository is renamed or deleted, because someone else may take the name.
allowed_repos:
  # An example: no GitHub owner can have this name.
  - repo: example.invalid/pytorch-backend
    forward_to_hud: false
    refs: [refs/heads/main]
    workflows: [nightly.yml]
