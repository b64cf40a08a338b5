"""Build and test PyTorch commits: scripts/nox -s SESSION -- OPTIONS"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))
import bootstrap

bootstrap.enter("nox")

import nox

import checks
import relay_zip
from torchrepro.nox import add_cell_sessions, run

# Sessions are listed in this order, and -t and -k run them in it, so builds come before tests.
# docs/nox.md shows how to add your own.


@nox.session(name="build-cuda", tags=["build"], venv_backend="none", default=False)
def build_cuda(session: nox.Session) -> None:
    """Build a commit into a verified CUDA image."""
    run(session, "build", "--platform", "cuda")


@nox.session(name="build-rocm", tags=["build"], venv_backend="none", default=False)
def build_rocm(session: nox.Session) -> None:
    """Build a commit into a verified ROCm image."""
    run(session, "build", "--platform", "rocm")


@nox.session(name="build-cpu", tags=["build"], venv_backend="none", default=False)
def build_cpu(session: nox.Session) -> None:
    """Build a commit into a verified CPU image."""
    run(session, "build", "--platform", "cpu")


@nox.session(tags=["build"], venv_backend="none", default=False)
def build(session: nox.Session) -> None:
    """Build a commit into a verified image of --platform."""
    run(session, "build")


@nox.session(name="tests-cpu", tags=["tests"], venv_backend="none", default=False)
def tests_cpu(session: nox.Session) -> None:
    """Run the CPU tests."""
    run(session, "test", "--category", "cpu")


@nox.session(name="tests-inductor", tags=["tests"], venv_backend="none", default=False)
def tests_inductor(session: nox.Session) -> None:
    """Run the compiler tests."""
    run(session, "test", "--category", "inductor")


@nox.session(name="tests-sgpu", tags=["tests", "gpu"], venv_backend="none", default=False)
def tests_sgpu(session: nox.Session) -> None:
    """Run the single-GPU tests."""
    run(session, "test", "--category", "sgpu")


@nox.session(name="tests-mgpu", tags=["tests", "gpu"], venv_backend="none", default=False)
def tests_mgpu(session: nox.Session) -> None:
    """Run the multi-GPU tests."""
    run(session, "test", "--category", "mgpu")


@nox.session(venv_backend="none", default=False)
def sanity(session: nox.Session) -> None:
    """Run the quick gate that pull requests get."""
    run(session, "sanity")


@nox.session(venv_backend="none", default=False)
def nightly(session: nox.Session) -> None:
    """Build, then run every category."""
    run(session, "nightly")


@nox.session(venv_backend="none", default=False)
def demo(session: nox.Session) -> None:
    """Show the whole story on the sample, with no GPU."""
    run(session, "demo")


@nox.session(venv_backend="none", default=False)
def investigate(session: nox.Session) -> None:
    """Triage a night, and bisect what is new within a time budget."""
    run(session, "investigate")


@nox.session(venv_backend="none", default=False)
def report(session: nox.Session) -> None:
    """Write a run as HTML, Markdown and JUnit."""
    run(session, "report")


@nox.session(name="determine-tests", tags=["workflow"], venv_backend="none", default=False)
def determine_tests(session: nox.Session) -> None:
    """List the tests of each category."""
    run(session, "select")


@nox.session(tags=["workflow"], venv_backend="none", default=False)
def matrix(session: nox.Session) -> None:
    """List the jobs of a platform's matrix, for a workflow."""
    run(session, "matrix")


@nox.session(tags=["workflow"], venv_backend="none", default=False)
def announce(session: nox.Session) -> None:
    """Tell the HUD that a pull request's job has started."""
    run(session, "announce")


@nox.session(tags=["workflow"], venv_backend="none", default=False)
def finish(session: nox.Session) -> None:
    """End a workflow job: remove containers, keep records."""
    run(session, "finish")


@nox.session(tags=["workflow"], venv_backend="none", default=False)
def receive(session: nox.Session) -> None:
    """Show a partner's result from the relay, and forward it."""
    run(session, "receive")


@nox.session(tags=["workflow"], venv_backend="none", default=False)
def gc(session: nox.Session) -> None:
    """Free disk space that torchrepro uses."""
    run(session, "gc")


checks.register()
relay_zip.register()
add_cell_sessions(Path(bootstrap.invoked_from()))
