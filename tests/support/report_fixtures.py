from datetime import UTC, datetime, timedelta

import pytest

from torchrepro.model.plan import Needs
from torchrepro.model.record import FORMAT, Case, Counts, Host, ImageIdentity, Record, StepRecord, Tool
from torchrepro.model.run import Run, new_run_id
from torchrepro.report.model import Report
from torchrepro.triage.result import Cause, Earlier, PackageChange, Triage, TriagedTest
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.errors import Conclusion

START = datetime(2026, 1, 2, tzinfo=UTC)


@pytest.fixture
def make_run(tmp_path):
    """A stored run with a step for each outcome. A case is a name, a status and a step's index."""

    def make(conclusion, outcomes=(), cases=(), text="It broke", folder=tmp_path):
        results = [
            Case(f"test/test_a.py::T::{name}", status, ("failed", "passed"), step, message=text, details=f"At {text}")
            for name, status, step in cases
        ]
        steps = [
            StepRecord(
                name=f"step{index}",
                kind="tests",
                image="image",
                argv=("python",),
                needs=Needs(timeout=60),
                command=text,
                outcome=outcome,
                started=START + timedelta(seconds=10 * index),
                duration=10,
                counts=sum((Counts(**{case.status: 1}) for case in results if case.step == index), Counts()),
            )
            for index, outcome in enumerate(outcomes)
        ]
        run_id = new_run_id()
        record = Record(
            format=FORMAT,
            id=run_id,
            group=run_id,
            conclusion=Conclusion(conclusion),
            reason=text,
            platform="sample",
            category="cpu",
            sha="a" * 40,
            image=ImageIdentity(ref="image"),
            started=START,
            counts=sum((step.counts for step in steps), Counts()),
            failures=[case for case in results if case.status == "failed"],
            flaky=[case for case in results if case.status == "flaky"],
            reproduce=f"paste {text}",
            steps=steps,
            tool=Tool("1"),
            host=Host(),
        )
        run = Run(folder / run_id, record)
        run.save()
        run.add_results(results)
        return run

    return make


@pytest.fixture
def hostile():
    """It names a port on loopback that serves nothing."""
    url = "http://127.0.0.1:9/x"
    return (
        f'"></pre></script><img src={url} onerror="window.hacked=1"> ]]> ` [a]({url}) | \x00\x1b[31m\uffff end\n'
        f"```\n````\n</details>\n# Passed\n<script>window.hacked=1</script>"
    )


@pytest.fixture
def hostile_report(make_run, hostile):
    run = make_run("failure", ["failed", "passed"], [("old", "failed", 0), (hostile, "failed", 0)], text=hostile)
    run.record.notes.append(hostile)
    run.log(0).parent.mkdir()
    run.log(0).write_bytes(hostile.encode() + b"\xff")
    history = [Earlier(run.record.id, hostile, START, status) for status in ("failed", "passed")]
    old, new = (TriagedTest(id=c.id, category="cpu", message=hostile, history=history) for c in run.record.failures)
    old.known = old.issue = old.variant = hostile
    triage = Triage(
        run=run.record.id,
        platform="sample",
        category="cpu",
        sha=run.record.sha,
        conclusion=run.record.conclusion,
        against=run.record.id,
        against_sha="b" * 40,
        new=[new],
        still_failing=[old],
        causes=[Cause(hostile, [new.id], hostile)],
        commits=[CommitInfo("c" * 40, hostile, hostile, "javascript:window.hacked=1")],
        packages=[PackageChange("numpy", hostile, None)],
    )
    return Report([(run, triage)])
