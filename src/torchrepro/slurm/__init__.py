"""Slurm, through its own commands. cli/slurm/ decides what to run there."""
