"""Wheels, reuse, extra packages, secrets and the other ways to build."""

import shutil
import subprocess

import pytest

from lab import NOX, Upstream, case_file, failed_ids, outcomes, serve_folder
from nightly_index import rewritten
from torchrepro.sample import BASE_IMAGE

TOKEN = "hf_0123456789abcdef"


@pytest.fixture
def wheel(machine, sample):
    machine.run("build", "--engine=host", "--sha", sample.nights[-1], "--output=dist")
    (exported,) = (machine.path / "dist").iterdir()
    return exported


@pytest.mark.slow
def test_an_export_replaces_only_a_wheel_that_it_wrote(machine, sample, wheel):
    again = ("build", "--engine=host", "--sha", sample.nights[-1], "--output=dist")
    machine.run(*again)
    wheel.write_bytes(b"My own build.")
    assert "did not write" in machine.run(*again, code=2).stderr
    assert wheel.read_bytes() == b"My own build."


@pytest.fixture
def index(tmp_path):
    with serve_folder(tmp_path / "index") as url:
        yield url


def test_last_nights_wheel_is_tested_with_its_own_tests_and_an_older_one_is_never_taken(
    podman, new_machine, upstream, sample, wheel, index, tmp_path
):
    machine = new_machine(upstream.path)
    machine.configure(wheel={"index": index}, image={"local": "torchrepro-sample-wheel:{sha}"})
    date = upstream.git("log", "-1", "--format=%s", "nightly")[:10].replace("-", "")
    rewritten(wheel, tmp_path / "index/torch", "2.14.0.dev20200101+cpu", sample.nights[0])
    missing = machine.inspect("build", code=3)
    assert ("has no wheel of torch for" in missing["reason"], missing["steps"]) == (True, [])

    published = rewritten(
        wheel, tmp_path / "index/torch", f"2.14.0.dev{date}+cpu", upstream.git("rev-parse", "nightly")
    )
    build, tests = machine.inspect("nightly", "--categories=cpu", code=1)["runs"]
    assert list(outcomes(build)) == ["install", "verify"]
    assert (tests["sha"], set(failed_ids(tests))) == (sample.nights[-1], set(sample.culprits))
    assert {result["verdict"] for result in machine.inspect("repro", code=1)["results"]} == {"reproduced"}
    assert machine.inspect("build", "--wheel", f"{index}/torch/{published.name}")["sha"] == sample.nights[-1]


@pytest.mark.slow
def test_an_exported_wheel_settles_its_commit_on_another_machine(new_machine, sample, wheel, tmp_path):
    other = new_machine(sample.path)
    record = other.inspect(
        "test", "--category=cpu", "--engine=host", "--build", "--wheel", wheel.parent, "-i", "test_nn", code=1
    )
    assert (record["sha"], record["sha_asserted"]) == (sample.nights[-1], False)
    anonymous = rewritten(wheel, tmp_path / "anonymous", "2.14.0", "Unknown")
    (tmp_path / "torch-1-py3-none-any.whl").write_bytes(wheel.read_bytes()[:500])
    refused = {
        ("--wheel", wheel, "--sha", sample.nights[0]): "is of commit",
        ("--wheel", anonymous): "does not say which commit",
        ("--wheel", tmp_path / "torch-1-py3-none-any.whl"): "cut off",
        ("--wheel", "nowhere"): "0 wheels",
    }
    for arguments, message in refused.items():
        assert message in other.run("build", "--engine=host", *arguments, code=2).stderr
    options = ("--engine=host", "--build", "--wheel", anonymous)
    assert other.test(sample.nights[-1], *options, category="inductor")["sha_asserted"]


def test_reuse_lays_python_over_an_earlier_image_and_never_native_code(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    new_test = {"torch/new.py": "A = 1\n", "test/test_new.py": case_file("def test_it(self): torch.new.A", "torch.new")}
    python = upstream.commit(new_test)
    build, _ = machine.call(
        *NOX, "-s", "build", "sanity", "--", *machine.options, "--untrusted", "--sha", python, "--json"
    ).json["runs"]
    assert list(outcomes(build)) == ["verify"]
    try:
        assert machine.test(python, "--build", "--reuse", "-i", "test_new")["counts"]["passed"] == 1
        assert "compile" in outcomes(machine.inspect("nightly", "--sha", python, "--categories=build-only")["runs"][0])
        native = upstream.commit({"aten/src/ATen/native/New.cpp": "int unused;\n"})
        assert "compile" in outcomes(machine.inspect("build", "--reuse", "--sha", native))
        assert "do not go together" in machine.run("build", "--reuse", "--push", code=2).stderr
    finally:
        machine.podman("rmi", "--no-prune", *{record["image"]["id"] for record in machine.records()[:3]})


def test_extra_packages_are_built_against_the_new_torch_at_their_pins(podman, new_machine, upstream, tmp_path):
    vision = Upstream(tmp_path / "vision")
    vision.path.mkdir()
    vision.git("init", "--quiet")
    make = """
import os, zipfile
os.mkdir("dist")
import torch
with zipfile.ZipFile("dist/vision-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("vision.py", f"BUILT_WITH = {torch.version.git_version!r}")
    wheel.writestr("vision-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: vision\\nVersion: 1\\n")
    wheel.writestr("vision-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
    wheel.writestr("vision-1.dist-info/RECORD", "")
"""
    pin = vision.commit({"make.py": make})
    vision.commit({"make.py": "raise SystemExit('this commit is not the pinned one')"})
    check = case_file("def test_it(self): self.assertEqual(vision.BUILT_WITH, torch.version.git_version)", "vision")
    sha = upstream.commit({"pins/vision.txt": f"{pin}\n", "test/test_vision.py": check})
    machine = new_machine(upstream.path)
    package = {"repository": str(vision.path), "pin": "pins/vision.txt", "command": ["python", "make.py"]}
    machine.configure(build={"packages": {"vision": package}})
    machine.run("build", "--sha", sha, "--output=dist")
    assert sorted(path.name.partition("-")[0] for path in (machine.path / "dist").iterdir()) == ["torch", "vision"]
    assert machine.test(sha, "-i", "test_vision")["counts"]["passed"] == 1
    assert "no pinned commit" in machine.run("build", "--sha", f"{sha}~1", code=2).stderr


def test_named_secrets_reach_their_steps_and_nothing_that_is_kept(podman, new_machine, upstream, tmp_path):
    leak = case_file(
        "def test_it(self): print(os.environ.get('HF_TOKEN')); self.fail(os.environ.get('HF_TOKEN', 'none'))"
    )
    script = ("set -euo pipefail", "set -euo pipefail\necho compiling with $HF_TOKEN")
    sha = upstream.commit({"test/test_leak.py": leak, ".ci/pytorch/build.sh": script})
    machine = new_machine(upstream.path, HF_TOKEN=TOKEN)
    machine.configure(secrets={"build": ["HF_TOKEN"], "tests": ["HF_TOKEN"]})
    done = machine.run("test", "--category=cpu", "--build", "--sha", sha, "-i", "test_leak", "--json", code=1)
    assert "compiling with ***" in done.stderr
    assert done.json["failures"][0]["message"].startswith("AssertionError: ***")
    assert TOKEN not in done.output + machine.podman("inspect", done.json["image"]["id"])
    assert subprocess.run(["grep", "-rlF", TOKEN, machine.home], capture_output=True).stdout == b""
    copy = shutil.copytree(done.json["path"], tmp_path / "from-a-stranger")
    assert machine.inspect("repro", copy, code=1)["results"][0]["message"].startswith("AssertionError: none")


@pytest.mark.slow
def test_a_remote_cache_takes_the_place_of_ccache(new_machine, upstream):
    machine = new_machine(upstream.path)
    stats = "printf 'Cache hits      3\\nCache hits (C/C++) 3\\nCache misses   1\\n'"
    launch = f'echo "$SCCACHE_BUCKET" >> {machine.path}/used; exec "$@"'
    machine.program("sccache", f'case "$1" in --show-stats) {stats};; --*) ;; *) {launch};; esac')
    machine.configure(build={"sccache": {"bucket": "objects", "region": "north"}})
    assert "75% hit rate" in machine.run("build", "--engine=host", "--sha", upstream.commit()).stdout
    assert set((machine.path / "used").read_text().split()) == {"objects"}


def test_architecture_and_swap_reach_podman(machine):
    machine.configure(toolchain={"architecture": "arm64"}, limits={"memory": "15g", "swap": "3g"})
    lines = machine.run("nightly", "--dry-run", "--categories=cpu").stdout
    assert "--arch=arm64" in lines.splitlines()[0]
    assert lines.count("--memory=15g --memory-swap=18g") == lines.count("podman run")


def test_a_build_that_no_requested_category_needs_is_skipped(machine):
    machine.configure(default_categories=["sgpu"])
    record = machine.inspect("build", "--engine=host", "--only-if-needed", "--categories=cpu,inductor", code=4)
    assert (record["conclusion"], record["steps"]) == ("skipped", [])


def test_a_wheel_gets_a_toolchain_of_its_python_and_the_line_to_build_again_finds_it(podman, machine, sample, wheel):
    (machine.config / "docker").mkdir()
    recipe = 'ARG DEFAULT_PYTHON=3.13\nFROM {}\nARG PYTHON\nRUN echo "asked for Python $PYTHON." && false\n'
    (machine.config / "docker/Dockerfile.asks").write_text(recipe.format(BASE_IMAGE))
    machine.configure(toolchain={"dockerfile": "Dockerfile.asks"})
    for minor, asked in ((11, "3.11"), (13, "")):
        own = shutil.copy(wheel, wheel.parent / wheel.name.replace("py3-none", f"cp3{minor}-cp3{minor}"))
        done = machine.run("build", "--wheel", own.relative_to(machine.path), "--json", code=3)
        assert f"asked for Python {asked}." in done.stderr
        assert f"--wheel {own}" in done.json["reproduce"]
