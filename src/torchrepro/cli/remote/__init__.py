"""Run commands on another host for `--on HOST`, follow them, and bring their records back.

`request.py` sends this very torchrepro, its libraries, and the files and runs that the commands name. The agent of
`ssh/` then starts a job, `cli/worker.py`, whose output goes to files. `job.py` polls those, so attaching again is the
same as following from the start. Images and a bisection's stored verdicts stay on that host.
"""
