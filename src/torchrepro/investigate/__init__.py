"""From a red run to its cause: triage, repro and shell."""
