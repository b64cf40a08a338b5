"""A full disk is the infrastructure's fault, and never the commit's."""

import pytest

from lab import outcomes

pytestmark = pytest.mark.usefixtures("podman")


def failed_build(machine, sha):
    done = machine.run("build", "--sha", sha, "--json", "--quiet", code=3)
    assert "Traceback" not in done.stderr
    (record,) = machine.records()
    assert record["conclusion"] == done.json["conclusion"] == "error" and not record["image"]["id"]
    return record


def test_a_layer_too_large_for_the_temporary_folder_is_refused_before_the_commit(new_machine, upstream, small_disk):
    machine = new_machine(upstream.path)
    machine.env["TMPDIR"] = str(small_disk(machine.path / "tmp", "1m"))
    record = failed_build(machine, upstream.commit({"docs/large.txt": "x" * 2**21}))
    assert f"{machine.env['TMPDIR']} has" in record["reason"] and "Point TMPDIR" in record["reason"]
    assert outcomes(record)["install"] == "passed" and not machine.containers(record)


def test_a_disk_that_fills_during_the_compile_is_an_error(new_machine, upstream, small_disk):
    machine = new_machine(upstream.path)
    small_disk(machine.home / "cache" / "builds", "80m")
    record = failed_build(machine, upstream.commit({".ci/pytorch/build.sh": "head -c 100M /dev/zero > object.o\n"}))
    assert outcomes(record)["compile"] == "error" and "disk is full" in record["reason"]


def test_a_disk_that_a_log_fills_is_an_error(new_machine, upstream, small_disk):
    machine = new_machine(upstream.path)
    small_disk(machine.home / "runs", "1m")
    record = failed_build(machine, upstream.commit({".ci/pytorch/build.sh": "yes warning\n"}))
    assert "No space left" in record["reason"] and not machine.containers(record)
