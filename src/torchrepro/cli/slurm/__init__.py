"""Run a command as Slurm jobs: `jobs` divides it, `submit` queues the parts, and `follow` shows them.

On its node, cli/slurm_worker.py runs each as an ordinary call on the same state folder, which the nodes must share.
Slurm does all the scheduling, so the jobs go on if the command that follows them is lost.
"""
