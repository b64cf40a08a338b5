"""Build and test PyTorch commits: scripts/nox -s SESSION -- OPTIONS"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))
import bootstrap

bootstrap.enter("nox")

import nox  # noqa: F401

import checks
import relay_zip
from torchrepro.nox import add_cell_sessions, command, run  # noqa: F401

# Sessions are listed in this order, and -t and -k run them in it, so builds come before tests.
# docs/extending.md shows how to add your own. One that is more than a single command needs `nox` and `run`.


@command("build", "--platform", "cuda", name="build-cuda", tags=["build"])
def build_cuda() -> None:
    """Build a commit into a verified CUDA image."""


@command("build", "--platform", "rocm", name="build-rocm", tags=["build"])
def build_rocm() -> None:
    """Build a commit into a verified ROCm image."""


@command("build", "--platform", "cpu", name="build-cpu", tags=["build"])
def build_cpu() -> None:
    """Build a commit into a verified CPU image."""


@command("build", tags=["build"])
def build() -> None:
    """Build a commit into a verified image of --platform."""


@command("test", "--category", "cpu", name="tests-cpu", tags=["tests"])
def tests_cpu() -> None:
    """Run the CPU tests."""


@command("test", "--category", "inductor", name="tests-inductor", tags=["tests"])
def tests_inductor() -> None:
    """Run the compiler tests."""


@command("test", "--category", "sgpu", name="tests-sgpu", tags=["tests", "gpu"])
def tests_sgpu() -> None:
    """Run the single-GPU tests."""


@command("test", "--category", "mgpu", name="tests-mgpu", tags=["tests", "gpu"])
def tests_mgpu() -> None:
    """Run the multi-GPU tests."""


@command("sanity")
def sanity() -> None:
    """Run the quick check for pull requests."""


@command("nightly")
def nightly() -> None:
    """Build, then run every category."""


@command("demo")
def demo() -> None:
    """Break a sample repository and find the culprits, with no GPU."""


@command("investigate")
def investigate() -> None:
    """Bisect a night's new failures, within a time limit."""


@command("report")
def report() -> None:
    """Write a run as HTML, Markdown and JUnit."""


@command("select", name="determine-tests", tags=["workflow"])
def determine_tests() -> None:
    """List the tests of each category."""


@command("matrix", tags=["workflow"])
def matrix() -> None:
    """List the jobs of a platform's matrix, for a workflow."""


@command("announce", tags=["workflow"])
def announce() -> None:
    """Tell the HUD that a pull request's job has started."""


@command("finish", tags=["workflow"])
def finish() -> None:
    """End a workflow job: remove its containers and save its records."""


@command("receive", tags=["workflow"])
def receive() -> None:
    """Show a partner's result from the results relay, and forward it."""


@command("gc", tags=["workflow"])
def gc() -> None:
    """Free disk space that torchrepro uses."""


checks.register()
relay_zip.register()
add_cell_sessions(Path(bootstrap.invoked_from()))
