"""--allow-known, and what triage says of the entries in known_failures.yml."""

from datetime import timedelta

import pytest
import yaml

from lab import NOX, case_file
from records import write_run
from torchrepro.model.plan import Needs
from torchrepro.model.record import MAX_LISTED, Counts, StepRecord, now
from torchrepro.triage.known_failures import KnownFailure
from torchrepro.triage.quarantine import allowance_for

TODAY = now().date()
RED = "def test_a(self): self.fail('old trouble')\n"


def know(machine, *entries):
    listed = [{"reason": "Reported.", **entry} for entry in entries]
    (machine.config / "known_failures.yml").write_text(yaml.safe_dump({"sample": listed}))


def test_only_a_run_with_nothing_but_known_failures_exits_0_and_it_stays_red(podman, machine, sample):
    first, second = sample.culprits
    known = {"test": first, "issue": "pytorch/pytorch#7", "expires": TODAY + timedelta(1)}
    session = (*NOX, "-s", "tests-cpu", "--", *machine.options, "--allow-known", "--quiet", "--json")
    know(machine, known)
    red = machine.call(*session, "--sha", sample.nights[-1], "-i", "test_autograd", "test_nn", code=1)
    assert f"{second} is not in known_failures.yml." in red.stderr

    replay = (*session, "--replay", red.json["id"])
    know(machine, known, {"test": second, "expires": TODAY - timedelta(1)})
    assert f"expired on {TODAY - timedelta(1)}" in machine.call(*replay, code=1).stderr

    know(machine, known, {"test": "test_nn", "message": "not\xa0close\n"})
    machine.env["GITHUB_ACTIONS"] = "true"
    done = machine.call(*replay)
    assert (done.json["conclusion"], done.json["replay_of"], done.json["differences"]) == (
        "failure",
        red.json["id"],
        [],
    )
    assert "--allow-known lets 2 known failures pass" in done.stderr
    assert f"{first} (1 test, until {known['expires']}): Reported. pytorch/pytorch#7" in done.stderr
    assert ("::warning::" in done.stderr, "::error::" in done.stderr) == (True, False)
    assert [record["conclusion"] for record in machine.records()] == ["failure"] * 3
    machine.run("test", "--category=cpu", "--replay", red.json["id"], code=1)

    know(machine, {"test": first, "expires": "01/02/2027"})
    assert "Expected a date such as" in machine.call(*replay, code=2).stderr
    assert len(machine.records()) == 4


@pytest.mark.slow
def test_a_known_failure_excuses_nothing_that_happened_beside_it(new_machine, upstream):
    bodies = {
        "plain": RED + "def test_b(self): pass",
        "crash": RED + "def test_b(self): os.abort()",
        "exit": RED + "def test_b(self): import atexit; atexit.register(os.abort)",
        "teardown": RED + "def test_b(self): pass\ndef tearDownClass(*_): 'after' in str(sys.argv) and os._exit(1)",
        "hang": RED + "def test_b(self): time.sleep(60)",
    }
    files = {f"test/test_{name}.py": case_file(body) for name, body in bodies.items()}
    files["test/distributed/test_distributed_spawn.py"] = case_file(RED)
    sha = upstream.commit(files | {"test/test_import.py": "import missing_module"})
    machine = new_machine(upstream.path)
    machine.configure(engine="host")
    know(machine, {"test": "test_*"}, {"test": "distributed/*"})
    machine.run("nightly", "--sha", sha, "--categories=cpu", "-i", "test_plain", "--allow-known")

    def refusal(*options):
        done = machine.run("test", "--category=cpu", "--sha", sha, "--allow-known", "--quiet", *options, code=1)
        return done.stdout.partition("--allow-known does not let this run pass:\n")[2]

    names = ("test_crash", "test_exit", "test_teardown", "test_import", "distributed/test_distributed_spawn")
    said = refusal("-i", *names)
    assert "test_crash.py::T::test_b crashed." in said
    assert "test_exit: a test process crashed" in said
    assert "test_teardown: A test process ended" in said
    assert "test_import.py failed as a whole" in said
    assert "tries no further backend" in said
    assert "timed out." in refusal("-i", "test_hang", "--timeout=3")
    assert "The run ended early" in refusal("-i", "test_plain", "--env=CONTINUE_THROUGH_ERROR=0")


def test_a_failure_past_the_end_of_the_records_list_counts(tmp_path):
    statuses = {f"old_{number}": "failed" for number in range(MAX_LISTED)} | {"new": "failed"}
    ended = {"outcome": "failed", "exit_code": 1, "counts": Counts(failed=len(statuses))}
    step = StepRecord(name="x", kind="tests", image="i", argv=("x",), needs=Needs(timeout=5), **ended)
    run = write_run(tmp_path, statuses, steps=[step])
    run.log(0).parent.mkdir()
    run.log(0).write_text("Got exit code 1\n")
    old, new = (KnownFailure(f"test/test_x.py::T::{name}*", "Reported.") for name in ("old", "new"))
    assert allowance_for(run, [old]).obstacles == ["test/test_x.py::T::new is not in known_failures.yml."]
    assert allowance_for(run, [old, new]).is_granted


def test_triage_names_entries_that_have_expired_or_have_passed_for_a_week(new_machine, upstream):
    machine = new_machine(upstream.path)
    # More runs than triage compares with, one of which skipped the cured test.
    for days in (7, 6, 5, 4, 3, 3, 2, 2, 1, 0):
        statuses = {
            "cured": "skipped" if days == 1 else "passed",
            "recent": "failed" if days == 7 else "passed",
            "wobbles": "flaky" if days == 5 else "passed",
            "young": "passed" if days < 7 else "skipped",
            "gone": "passed" if days else "skipped",
            **dict.fromkeys(("overdue", "due_later"), "failed"),
        }
        write_run(machine.home / "runs", statuses, sha=upstream.commit(), started=now() - timedelta(days))
    extra = {"overdue": {"expires": TODAY - timedelta(1)}, "due_later": {"expires": TODAY + timedelta(1)}}
    know(machine, *({"test": f"test_x::T::{name}", "issue": "o/r#1", **extra.get(name, {})} for name in statuses))
    done = machine.run("triage", "--json")
    assert [(entry["test"].rpartition(":")[2], entry["state"]) for entry in done.json["stale_known"]] == [
        ("overdue", "expired"),
        ("cured", "passing"),
    ]
    assert [(test["known"], test["issue"]) for test in done.json["still_failing"]] == [
        (None, ""),
        ("Reported.", "o/r#1"),
    ]
    assert "T::cured (o/r#1) has passed in cpu for a week" in done.stderr
    assert "T::due_later (known: Reported. o/r#1)" in done.stderr
