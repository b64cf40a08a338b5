"""From a red run to its cause: repro, triage and bisect."""
