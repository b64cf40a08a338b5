"""From two images of one commit to the packages that tell them apart, and on to a release."""

import hashlib
import json
import sys
from dataclasses import dataclass

from knobs import knob, python
from lab import free_port
from small_wheels import image_with, serve_index, wheel

LOGIN = "reader:hunter2hunter2"
RELEASES = ["1.0", "1.1", "1.2", "1.3", "1.4rc1", "1.4", "1.5", "1.6", "1.7", "2.0"]
# Each knob reads some packages, and is turned if it returns true.
KNOBS = (
    python("a", "import alpha, needed; return alpha.VERSION >= '1.3'")
    | python("b", "import core, front; return front.VERSION == '2'")
    | python("c", "import importlib.util as u; return bool(u.find_spec('plugin')) or not u.find_spec('dropped')")
    | python("d", "import importlib.util as u; return bool(u.find_spec('plugin'))")
)
PIN = ".ci/docker/ci_commit_pins/triton.txt"
# torchrepro, whose time runs out when it has made as many images as the first argument says.
HURRIED = """
import sys
from torchrepro.bisect.packages.swaps import SwapOracle
from torchrepro.cli.main import main

def run_all(self, swaps, run_all=SwapOracle.run_all):
    if len({*self.tried, *swaps}) > int(sys.argv[1]):
        self.prober.bisection.budget.deadline = 0
    run_all(self, swaps)

SwapOracle.run_all = run_all
sys.exit(main(sys.argv[2:]))
"""


@dataclass
class Pair:
    bisector: object
    sha: str
    good: str
    bad: str

    def bisect(self, *more):
        return self.bisector.bisect([self.sha], *self.images, *more)

    def hurried(self, images, *more):
        machine, arguments = self.bisector.machine, self.bisector.arguments([self.sha], *self.images, *more)
        return machine.call(sys.executable, "-c", HURRIED, images, "bisect", *machine.options, *arguments, "--json")

    @property
    def images(self):
        return "--good-image", self.good, "--bad-image", self.bad


def pair(bisector, folder, good, bad):
    """`good` and `bad` write each side's wheels."""
    sha = bisector.history(KNOBS)[-1]
    base, images = bisector.build(sha)["id"], []
    for write in (good, bad):
        write(folder / write.__name__)
        images.append(image_with(bisector.machine, bisector.engine, base, folder / write.__name__))
    return Pair(bisector, sha, *images)


def culprits(result):
    return [tuple(package.values()) for package in result["culprit_packages"]]


def write_index(folder, address, releases=RELEASES):
    """1.3 has no wheel for Linux and 1.4 was yanked, which makes 1.5 the first bad one that can be installed."""
    links = []
    for version in releases:
        file = wheel(
            folder / "files", "alpha", version, tag="py3-none-win_amd64" if version == "1.3" else "py3-none-any"
        )
        url = f"http://{address}/files/{file.name}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}"
        links.append(f'<a href="{url}" {"data-yanked" * (version == "1.4")}>{file.name}</a>')
    (folder / "alpha").mkdir()
    (folder / "alpha/index.html").write_text("\n".join(links))


def test_each_test_gets_its_own_smallest_fix(contained, tmp_path):
    def front(folder, version):
        check = f"import core\nassert core.VERSION == '{version}', 'wrong core'\nVERSION = '{version}'\n"
        wheel(folder, "front", version, {"front.py": check}, requires=[f"core=={version}"])
        wheel(folder, "core", version)

    def good(folder):
        front(folder, "1")
        wheel(folder, "alpha", "1.0")
        wheel(folder, "dropped", "1")
        wheel(folder, "needed", "1", {"needed.py": "import torch.old_api"})
        wheel(folder, "part-of-torch", "1", {"torch/old_api.py": ""})

    def bad(folder):
        front(folder, "2")
        wheel(folder, "alpha", "2.0")
        wheel(folder, "plugin", "1")
        wheel(folder, "needed", "2")

    images, machine = pair(contained, tmp_path, good, bad), contained.machine
    listing = ("images", "--quiet", f"--filter=label=torchrepro.commit={images.sha}")
    before = machine.podman(*listing)
    try:
        with serve_index(tmp_path / "index", LOGIN) as (address, asked):
            write_index(tmp_path / "index", address)
            machine.configure(pip_index=f"http://{LOGIN}@{address}")
            done = images.bisect(knob("a"), knob("b"), knob("c"))
        one, tied, added = done.json["results"]
        assert [result["verdict"] for result in (one, tied, added)] == ["environment"] * 3
        assert culprits(one) == [("pip:alpha", "1.0", "2.0", "1.5")]
        assert culprits(tied) == [("pip:core", "1", "2"), ("pip:front", "1", "2")]
        assert culprits(added) == [("pip:dropped", "1", None), ("pip:plugin", None, "1")]
        seen = {row["where"]: (row["failed"] > 0, row["passed"] > 0) for row in one["evidence"]}
        assert (seen["the bad image with alpha 1.2"], seen["the bad image with alpha 1.5"]) == (
            (False, True),
            (True, False),
        )
        assert "alpha 1.3, 1.4." in " ".join(one["notes"])
        assert "The test cannot be run with the good image's needed." in one["notes"]
        assert not [path for path in asked if "1.3" in path or "1.4" in path]
        stored = b"".join(path.read_bytes() for path in machine.home.glob("runs/**/*") if path.is_file())
        assert "hunter2" not in done.output and b"hunter2" not in stored
        assert machine.podman(*listing) == before
    finally:
        machine.podman("rmi", "--no-prune", images.good, images.bad)


def test_what_no_swap_fixes_is_left_to_what_remains(contained, sample):
    machine = contained.machine
    label = '--format={{index .Labels "torchrepro.toolchain"}}'
    ours = machine.podman("inspect", label, f"torchrepro-sample:{sample.nights[-2]}")
    (machine.config / "docker").mkdir()
    (machine.config / "docker/Dockerfile.cudnn").write_text(
        f"FROM {ours}\nCOPY commit/{PIN} /pin\n"
        "RUN mkdir /etc/torchrepro && echo cudnn=$(cat /pin) > /etc/torchrepro/resolved.txt"
        " && cd /opt/venv/lib/*/site-packages && touch triton.py"
        ' && printf "Name: triton\\nVersion: $(cat /pin)\\n" > triton.egg-info\n'
    )
    machine.configure(toolchain={"dockerfile": "Dockerfile.cudnn"})
    commits = contained.history(python("a", "return open('/pin').read() == '9'") | {PIN: "8"}, {PIN: "9"})[1:]
    for sha, driver, code in zip(commits, ("570.1", "580.2"), (0, 1), strict=True):
        run = machine.test(sha, "--build", "-i", "test_knobs", code=code)
        path = machine.home / "runs" / run["id"] / "run.json"
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"host": record["host"] | {"driver": driver}}))
    done = machine.run("bisect", run["id"], "--json")
    (result,) = done.json["results"]
    assert (result["verdict"], result["culprit_packages"]) == ("environment", [])
    assert [tuple(change.values()) for change in result["remaining"]] == [
        ("driver", "570.1", "580.2"),
        ("resolved:cudnn", "8", "9"),
    ]
    (swap,) = [row for row in result["evidence"] if "the bad image with" in row["where"]]
    assert (swap["where"], swap["passed"]) == ("the bad image with triton 8", 0) and 0 < swap["failed"] <= 2


def test_on_the_host_only_a_proved_package_is_named_and_the_index_may_be_down(host, tmp_path):
    def good(folder):
        for name, version in {"alpha": "1.2", "beta": "1", "gamma": "1", "delta": "1"}.items():
            wheel(folder, name, version)
        wheel(folder, "needed", "1")

    def bad(folder):
        for name in ("alpha", "beta", "gamma", "delta", "plugin"):
            wheel(folder, name, "2.0")
        wheel(folder, "needed", "1")

    images, config = pair(host, tmp_path, good, bad), host.machine.config / "platforms/sample.yml"
    (early,) = images.hurried(1, knob("a")).json["results"]
    assert (early["verdict"], early["culprit_packages"]) == ("environment", [])
    assert "The time ran out in the search for packages. The same command goes on from here." in early["notes"]

    try:
        host.machine.configure(pip_index=f"http://{LOGIN}@127.0.0.1:{free_port()}")
        done = images.bisect(knob("a"), knob("d"))
    finally:
        config.unlink()
    fixed, unfixed = done.json["results"]
    assert culprits(fixed) == [("pip:alpha", "1.2", "2.0")]
    assert "could not be fetched" in " ".join(fixed["notes"]) and "hunter2" not in done.output
    assert (culprits(unfixed), unfixed["remaining"]) == ([], [{"name": "pip:plugin", "before": None, "after": "2.0"}])
    assert "The host engine cannot remove a package: plugin." in unfixed["notes"]


def test_an_index_that_lacks_the_good_version_gives_a_range_of_releases(host, tmp_path):
    def good(folder):
        wheel(folder, "alpha", "1.2")
        wheel(folder, "needed", "1")

    def bad(folder):
        wheel(folder, "alpha", "2.0")
        wheel(folder, "needed", "1")

    images = pair(host, tmp_path, good, bad)
    with serve_index(tmp_path / "index", LOGIN) as (address, _):
        write_index(tmp_path / "index", address, ["1.5", "2.0"])
        try:
            host.machine.configure(pip_index=f"http://{LOGIN}@{address}")
            (result,) = images.bisect(knob("a")).json["results"]
        finally:
            (host.machine.config / "platforms/sample.yml").unlink()
    assert culprits(result) == [("pip:alpha", "1.2", "2.0")]
    assert "The first bad release of alpha is one after 1.2, up to 1.5." in result["notes"]
