"""The command logs."""

import tracemalloc
from pathlib import Path

import pytest

from lab import case_file
from records import write_run
from torchrepro.model import bundle
from torchrepro.model.record import Case
from torchrepro.triage.logs import log_of_case

FILES = {
    "test/test_loud.py": case_file(
        r"""
def test_a(self): print("said by a")
def test_b(self):
    print("said by b\n::error::forged \x1b[2J\x1b]0;title\x07")
    self.fail("wrong\n::error::forged")
def test_c(self): print("said by c")
"""
    ),
    "test/test_crash.py": case_file("def test_a(self): print('last words', flush=True); os.abort()"),
    "test/test_flaky.py": case_file(
        "tries = []\ndef test_a(self): self.tries.append(1); assert self.tries[1:], 'once'"
    ),
    "test/test_import.py": "import missing_module",
}
TEST = "test/test_x.py::T::test_a"


def with_log(folder, text, **statuses):
    run = write_run(folder, statuses or {"test_a": ("failed", "Wrong.")})
    run.log(0).parent.mkdir()
    run.log(0).write_text(text)
    return run


@pytest.mark.slow
def test_each_kind_of_failure_in_the_shards_of_a_job(new_machine, upstream):
    machine, sha = new_machine(upstream.path), upstream.commit(FILES)
    machine.configure(engine="host")
    machine.run("build", "--sha", sha)
    for shard in ("1/2", "2/2"):
        run = machine.test(sha, "--shard", shard, "-i", *FILES, code=1)["id"]
    found = {entry["id"].removeprefix("test/test_"): entry for entry in machine.inspect("logs", run)["logs"]}
    assert len(found) == 4
    assert list(found)[-1] == "flaky.py::T::test_a"
    assert "AssertionError: once" in found["flaky.py::T::test_a"]["traceback"]
    assert all(words in found["crash.py::T::test_a"]["log"] for words in ("last words", "Got exit code -6"))
    assert "No module named 'missing_module'" in found["import.py"]["log"]
    loud = found["loud.py::T::test_b"]
    assert [name for name in "abc" if f"said by {name}" in loud["log"]] == ["b"]
    with Path(loud["log_file"]).open() as log:
        assert log.readlines()[loud["line"] - 1].startswith("test_loud.py::T::test_b ")

    shown = machine.run("logs", run, "--test", "T.test_b").output
    assert shown.count("Traceback") == 1
    assert {line[:2] for line in shown.splitlines() if "forged" in line} == {"| "}
    assert "\x1b" not in shown
    assert "said by c" in machine.run("logs", run, "--test", "test_loud::T::test_c").stdout
    refused = machine.run("logs", run, "--test", "test_loud::T::tset_b", code=2).stderr
    assert "These come nearest:\n  test/test_loud.py::T::test_b\n" in refused

    broken = upstream.commit({"aten/src/ATen/native/UnaryOps.cpp": "not C++"})
    machine.run("nightly", "--sha", broken, "--categories=cpu", code=1)
    build = machine.inspect("logs")["logs"][0]
    assert all("UnaryOps.cpp:1" in build[key] for key in ("message", "log"))
    assert "ran no tests" in machine.run("logs", "--test", TEST, code=2).stderr


def test_one_failure_of_each_cause_comes_first(machine):
    write_run(machine.home / "runs", {"test_a": "passed"})
    assert "No test failed" in machine.run("logs").stdout
    messages = {"test_a": "KeyError: 1", "test_b": "KeyError: 2", "test_c": "OSError\x1b[2J"}
    write_run(machine.home / "runs", {name: ("failed", message) for name, message in messages.items()})
    done = machine.run("logs", "--limit=2", "--json")
    assert [entry["message"] for entry in done.json["logs"]] == [messages["test_a"], messages["test_c"]]
    assert "\n| OSError\n" in done.stderr
    assert (done.json["total"], "1 more" in done.stderr) == (3, True)


def test_a_copy_with_only_the_end_of_the_log_says_so_and_no_link_is_followed(machine, tmp_path):
    text = f"\ntest_x.py::T::test_a FAILED\ntest_x.py::T::test_b {'.' * 2**17}\ntest_x.py::T::test_c hangs here"
    run = with_log(tmp_path, text, test_a=("failed", "Wrong."), test_c="failed")
    bundle.pack(run, tmp_path / "run.zip")  # As --push does.
    early, late = machine.inspect("logs", tmp_path / "run.zip")["logs"]
    assert (early["message"], early["log"], late["log"]) == ("Wrong.", "", "test_x.py::T::test_c hangs here")
    assert "only the end of the log" in early["note"]

    run.log(0).rename(tmp_path / "private")
    run.log(0).symlink_to(tmp_path / "private")
    assert [entry["log"] for entry in machine.inspect("logs", run.path)["logs"]] == ["", ""]


def test_a_backends_failure_has_that_backends_part(tmp_path):
    start = "Test results will be stored in test-reports/dist-{0}/{0}.xml\ntest_x.py::T::test_a on {0}\n=== end ===\n"
    run = with_log(tmp_path, "".join(map(start.format, ("gloo", "nccl", "ucc"))))
    assert log_of_case(run, Case(TEST, "failed", ("failed",), 0, variant="nccl")).log == "test_x.py::T::test_a on nccl"


def test_a_huge_part_keeps_its_two_ends_in_little_memory(tmp_path):
    run = with_log(tmp_path, "\n" * 10 + "test_x.py::T::test_a first\n" + f"{'x' * 1023}\n" * 2**16 + "last")
    tracemalloc.start()
    found = log_of_case(run, next(run.results()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.line, found.log[:26], found.log[-4:]) == (11, "test_x.py::T::test_a first", "last")
    assert "bytes are left out" in found.log
    assert peak < 2**20
