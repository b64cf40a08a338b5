"""A run brings its config, so the commands about it need no option."""

import shutil

import pytest

from lab import TORCHREPRO


@pytest.fixture
def nights(machine, sample):
    """A green and a red night, of a platform that only --config-dir knows."""
    settings = "extends: sample\nengine: host\ncategories: {cpu: {critical: [test_nn]}}\n"
    (machine.config / "platforms/mine.yml").write_text(settings)
    machine.program("podman", "exit 125")  # gc must not reach the real store.
    for sha, code in zip(sample.nights[-2:], (0, 1), strict=True):
        machine.run("nightly", "--platform=mine", "--categories=cpu", "--tier=critical", "--sha", sha, code=code)


@pytest.mark.slow
def test_bare_commands_work_after_a_run_with_a_config_folder(nights, machine, sample):
    def bare(*words, **options):
        return machine.call(*TORCHREPRO, *words, **options)

    assert bare("triage", "--json").json["against_sha"] == sample.nights[-2]
    assert bare("report", "--json").json["conclusion"] == "failure"
    assert bare("report", sample.nights[-1][:9], "--json").json["conclusion"] == "failure"
    assert "test_softmax_large_logits" in bare("history").stdout
    assert "test_softmax_large_logits" in bare("logs").stdout
    assert "reproduced" in bare("repro", code=1).stdout
    assert "inside" in bare("shell", input=b"echo in''side").stdout
    assert bare("bisect", "--dry-run", "--json").json["estimates"]
    bare("gc")

    moved = shutil.move(machine.config, machine.path / "moved")
    assert f"{machine.config}, which is gone" in bare("triage", code=2).stderr
    assert bare("triage", "--config-dir", moved, "--json").json["against_sha"] == sample.nights[-2]
