"""scripts/nox, plain nox and plain invoke on a new checkout. These install from the package registry."""

import json
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor

import pytest

# On one worker, so that the environments are made once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("entry-points")]

PROBE = """
import json, nox

@nox.session(venv_backend="none", default=False)
def probe(session):
    print(json.dumps([sys.prefix, session.invoked_from, session.posargs]))
"""


def run(*argv, cwd=None, code=0):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module", autouse=True)
def first_calls(checkout):
    with (checkout / "noxfile.py").open("a") as noxfile:
        noxfile.write(PROBE)
    argv = [checkout / "scripts/nox", "-s", "probe", "--", "two words"]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: run(*argv, cwd=checkout.parent), range(2)))


@pytest.fixture(scope="module")
def plain(checkout, tmp_path_factory):
    """The bin folder of an environment with nox and invoke, and nothing of ours."""
    env = tmp_path_factory.mktemp("plain")
    venv.create(env, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python"]
    run(*pip, "install", "--no-compile", "--constraint", checkout / "constraints.txt", "nox", "invoke")
    return env / "bin"


def test_two_first_calls_set_up_once_and_keep_stdout_clean(checkout, first_calls):
    assert sum("Setting up" in call.stderr for call in first_calls) == 1
    for call in first_calls:
        assert json.loads(call.stdout) == [str(checkout / ".nox/env"), str(checkout.parent), ["two words"]]


def test_only_pinned_runtime_dependencies_are_installed(checkout):
    installed = run(checkout / ".nox/env/bin/python", "-m", "pip", "freeze", "--exclude-editable").stdout.split()
    assert set(installed) <= set((checkout / "constraints.txt").read_text().splitlines())
    assert not any(pin.startswith("mypy") for pin in installed)


def test_the_source_is_live(checkout):
    (checkout / "src/torchrepro/added.py").touch()
    run(checkout / ".nox/env/bin/python", "-c", "import torchrepro.added")
    assert "usage: torchrepro" in run(checkout / ".nox/env/bin/torchrepro", "--help").stdout


def test_bare_nox_lists_sessions_and_starts_none(checkout):
    done = run(checkout / "scripts/nox")
    for session in ("build-cuda", "tests-sgpu", "selftest", "lint", "acceptance", "benchmark"):
        assert f"- {session} " in done.stdout
    assert "Running session" not in done.stderr


def test_plain_nox_moves_in_with_its_directory_and_arguments(checkout, plain):
    done = run(plain / "nox", "-f", "../noxfile.py", "-s", "probe", "--", "-k", "a or b", cwd=checkout / "config")
    assert json.loads(done.stdout) == [str(checkout / ".nox/env"), str(checkout / "config"), ["-k", "a or b"]]


def test_plain_invoke_moves_in_with_its_directory_and_arguments(checkout, plain):
    run(plain / "invoke", "sample", "an upstream", cwd=checkout / "docker")
    assert (checkout / "docker/an upstream/test/run_test.py").exists()


def test_invoke_lists_commands_and_exits_with_our_codes(checkout, plain):
    assert "  nightly " in run(plain / "invoke", "--list", cwd=checkout).stdout
    assert "--no-such" in run(plain / "invoke", "build", "--no-such", cwd=checkout, code=2).stderr


def test_a_task_reached_through_invokes_parser_refuses(checkout, plain):
    assert "invoke build [OPTIONS]" in run(plain / "invoke", "-e", "build", cwd=checkout, code=2).stderr
