"""What is asked for and what is tested never contradict each other."""

import os

import pytest

from lab import TORCHREPRO
from nightly_index import rewritten
from torchrepro.engine.host import HostEngine

NIGHT = "2.14.0.dev20260821"


@pytest.mark.parametrize(
    ("platform", "variant", "refusal"),
    [
        ("cpu", "rocm7.0", "is for ROCm 7.0, and the platform cpu for CPU"),
        ("cpu-wheel", "cu130", "is for CUDA 13.0, and the platform cpu-wheel for CPU"),
        ("cuda", "cpu", "for CUDA 13.0"),
        ("cuda", "cu128", "is for CUDA 12.8"),
        ("cuda-wheel", "xpu", "is for XPU"),
        ("rocm", "rocm7.1", "for ROCm 7.14.0"),
        ("sample", "rocm7.0", "for CUDA"),
        ("cpu", "cpu", None),
        ("cuda", "cu130", None),
        ("cuda-wheel", "cu134", None),
        ("rocm", "rocm7.14", None),
    ],
)
def test_a_versions_accelerator_must_be_the_platforms(machine, sample, platform, variant, refusal):
    where = ("--platform", platform, "--upstream", sample.path, "--registry=none", "--dry-run")
    done = machine.call(*TORCHREPRO, "build", *where, "--sha", f"{NIGHT}+{variant}", code=2 if refusal else 0)
    assert (refusal or "podman run") in done.output


@pytest.fixture
def foreign(new_machine, upstream):
    """Makes an image with none of our labels, whose torch says of itself what it is told to."""
    machine = new_machine(upstream.path)
    machine.sha = upstream.commit()
    upstream.git("tag", "v2.6.0")
    built = machine.inspect("build", "--engine=host", "--sha", machine.sha, "--output=dist")["image"]["id"]
    engine = HostEngine(machine.home / "cache/host", None)
    stored = engine._stored(built)
    (file,) = engine._root(stored.layers[0]).glob("venv/lib/*/site-packages/torch/version.py")

    def make(version, commit):
        file.write_text(f"__version__ = {version!r}\ngit_version = {commit!r}\ncuda = hip = None\n")
        stored.id, stored.labels = os.urandom(32).hex(), {}
        engine._store(stored, "theirs")
        return "theirs"

    make.machine = machine
    return make


@pytest.mark.slow
def test_an_image_is_refused_for_what_it_contradicts_and_not_for_what_it_cannot_prove(foreign, upstream, sample):
    machine, other, cut = foreign.machine, sample.nights[0], upstream.git("rev-parse", "nightly")
    for version, commit, asked, outcome in [
        ("2.14.0a0", other, machine.sha, f"is of commit {other[:12]}"),
        ("2.14.0a0", "f" * 40, machine.sha, "is of commit ffff"),
        (f"2.14.0a0+git{other[:7]}", "Unknown", machine.sha, f"is of commit {other[:7]}"),
        ("2.7.1", "Unknown", "2.6.0", "is torch 2.7.1, not 2.6.0"),
        ("2.7.1", "Unknown", "2026-08-21", "not the night of 2026-08-21"),
        ("2.6.0", "Unknown", "2.6.0+cu124", "is for CPU, not CUDA 12.4"),
        ("2.6.0", "Unknown", machine.sha, True),
        ("2.6.0", "f" * 40, "2.6", True),
        (f"{NIGHT}+cpu", cut, sample.nights[-1], False),
    ]:
        words = ("--engine=host", "--image", foreign(version, commit), "-i", "test_torch")
        record = machine.test(asked, *words, code=0 if isinstance(outcome, bool) else 2)
        if isinstance(outcome, bool):
            assert record["sha_asserted"] == outcome
        else:
            assert outcome in record["reason"]

    image = foreign("2.14.0a0", other)
    ends = ("--good", sample.nights[-2], "--bad", machine.sha, "--bad-image", image, "--command=false")
    assert "is of commit" in machine.run("bisect", "--engine=host", *ends, code=2).stderr
    machine.configure(build={"expect": {"cuda": "13.0"}})
    assert "is for CPU, and the platform" in machine.run("sanity", "--engine=host", "--image", image, code=2).stderr


@pytest.mark.slow
def test_a_wheel_is_held_to_the_same_rule(foreign, tmp_path):
    machine = foreign.machine
    (wheel,) = (machine.path / "dist").iterdir()
    for version, commit, refusal in [
        ("2.7.1", "Unknown", "is torch 2.7.1, not 2.6.0"),
        ("2.14.0a0", "f" * 40, "is of commit ffff"),
        ("2.6.0+rocm6.2", "Unknown", "is for ROCm 6.2"),
    ]:
        given = rewritten(wheel, tmp_path / "given", version, commit)
        assert refusal in machine.run("build", "--engine=host", "--wheel", given, "--sha=2.6.0", code=2).stderr
