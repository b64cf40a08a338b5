"""A real shared library over the copy that the image's torch has."""

import hashlib

import pytest

from lab import case_file, outcomes

LOAD = "import ctypes, torch; rccl = ctypes.CDLL(torch.__path__[0] + '/lib/librccl.so.1')"
CASES = f"""
def test_answer(self):
    {LOAD}
    self.assertEqual(rccl.answer(), 2)

def test_limits(self):
    self.assertEqual((resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], os.environ["NCCL_DEBUG"]), (2**20, "INFO"))
"""


@pytest.fixture
def image(runner, sample, compile_library, tmp_path):
    """As a wheel would have it: torch with a library of its own, which answers 1."""
    compile_library(tmp_path / "own" / "librccl.so.1", 1)
    (tmp_path / "own" / "test_c10d.py").write_text(case_file(CASES, "os, resource"))
    copy = "cp /own/*.so.1 /opt/venv/lib/*/site-packages/torch/lib; cp /own/*.so.1 /opt; cp /own/*.py /pytorch/test"
    base, name = f"localhost/torchrepro-sample:{sample.nights[-2]}", f"with-rccl-{abs(hash(tmp_path))}"
    runner.podman("run", "--name", name, "--volume", f"{tmp_path}/own:/own:z", base, "sh", "-ec", copy)
    made = runner.podman("commit", "--quiet", name).split()[-1]
    runner.podman("rm", name)
    yield made
    runner.podman("rmi", "--no-prune", *{record["image"]["id"] for record in runner.records()}, made)


def test_ours_is_loaded_or_the_run_is_an_error(
    runner, image, sample, write_suite, compile_library, artifacts, tmp_path
):
    def configure(probe=LOAD, memlock="1m"):
        cpu = {"sanity": ["test_c10d"], "sanity_filters": {"test_c10d": "test_answer"}, "critical": ["test_c10d"]}
        settings = {"limits": {"memlock": memlock}, "env": {"NCCL_DEBUG": "INFO"}, "categories": {"cpu": cpu}}
        write_suite(runner, "lib", libraries={"names": ["librccl"], "probe": probe}, **settings)

    def test(*arguments, code=0):
        return runner.test(sample.nights[-2], "--suite", "lib", "--image", image, *arguments, code=code)

    fresh = compile_library(tmp_path / "build" / "lib" / "librccl.so.1.0", 2)
    fresh.with_name("librccl.so").symlink_to(fresh.name)
    given = ("--libraries", tmp_path / "build")
    artifacts.files = {"rccl": [fresh]}
    runner.env |= artifacts.env

    configure()
    smoke = test("--tier", "smoke", "--artifact-run", "7")
    assert outcomes(smoke) == {"check libraries": "passed", "test_c10d": "passed"}
    assert smoke["image"]["layer"] == {"libraries/librccl": hashlib.sha256(fresh.read_bytes()).hexdigest()}
    whole = test("--tier", "all", *given)
    assert (smoke["counts"]["passed"], whole["counts"]["passed"]) == (1, 2)

    for probe, complaint in {
        "import torch": "is not loaded",
        f"{LOAD}; ctypes.CDLL('/opt/librccl.so.1')": "is NOT",
    }.items():
        configure(probe)
        unproved = test(*given, code=3)
        assert complaint in unproved["reason"]
        assert outcomes(unproved) == {"check libraries": "error", "test_c10d": "not-run"}

    configure(memlock="512k")
    assert "asks to lock more memory" in runner.run("repro", whole["id"], "--full", code=2).stderr

    compile_library(tmp_path / "build" / "old" / "librccl.so.1", 3)
    refused = runner.run("test", "--category", "cpu", "--suite", "lib", "--image", image, *given, code=2)
    assert "only one can be tested" in refused.stderr
