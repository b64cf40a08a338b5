import subprocess
import sys

from acceptance.history import make_history

SHARES = "return _from_dlpack(dlpack)"
COMMITS, CULPRIT = 5, 4
CHECK = "import torch; from torch.utils.dlpack import from_dlpack; [from_dlpack(torch.ones(9)) for _ in range(100)]"
NEIGHBOUR = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0, 6)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0, 6))
"""


def test_a_slowdown_is_named_beside_a_neighbour_that_is_busy_at_random(run_command, pytorch, tmp_path):
    slowdown = ("torch/utils/dlpack.py", SHARES, f"sum(range(500_000))\n    {SHARES}")
    history = make_history(pytorch, tmp_path / "upstream", COMMITS, {CULPRIT: slowdown})
    options = (*history.options(), "--command", f"python -c '{CHECK}'", "--metric=time")
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as neighbour:
        try:
            found = run_command("bisect", *options)
        finally:
            neighbour.kill()
    print(found["markdown"])
    (result,) = found["results"]
    assert (result["verdict"], result["commits"], found["compiles"]) == ("culprit", [history.shas[CULPRIT]], 0)
    assert result["metric"]["after"] > result["metric"]["before"]
