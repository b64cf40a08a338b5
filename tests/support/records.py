"""Run folders made without running anything."""

import time

from msgspec.structs import replace

from torchrepro.model.plan import Needs
from torchrepro.model.record import FORMAT, MAX_LISTED, Case, Counts, Host, ImageIdentity, Record, StepRecord, Tool, now
from torchrepro.model.run import Run, new_run_id
from torchrepro.util.errors import Conclusion


def write_run(runs_folder, statuses, sha="a" * 40, files=(), **fields):
    """`statuses` maps a case of test_x.py to its status, or to its status and message.

    `files` are those that the run planned, such as "test_y" or "test_y -k quick", if not test_x alone.
    """
    cases = []
    for name, value in statuses.items():
        status, message = (value, "") if isinstance(value, str) else value
        attempts = {"flaky": ("failed", "passed")}.get(status, (status,))
        cases.append(
            Case(f"test/test_x.py::T::{name}", status, attempts, 0, message=message, passed_alone="alone" in name)
        )
    counts = Counts(*(sum(case.status == status for case in cases) for status in Counts.__struct_fields__))
    step = StepRecord(
        name="test_x",
        kind="tests",
        image="i",
        argv=("python",),
        needs=Needs(timeout=5),
        test="test_x",
        counts=counts,
        outcome="failed" if counts.failed else "passed",
    )
    run_id = new_run_id()
    defaults = {
        "group": run_id,
        "foreign": False,
        "platform": "sample",
        "category": "cpu",
        "conclusion": Conclusion.FAILURE if counts.failed else Conclusion.SUCCESS,
        "image": ImageIdentity(ref="image", id="1" * 64),
        "host": Host(engine="podman"),
        "started": now(),
        "finished": now(),
        "steps": [replace(step, test=file.split()[0], argv=("python", *file.split())) for file in files] or [step],
    }
    record = Record(
        format=FORMAT,
        id=run_id,
        sha=sha,
        counts=counts,
        failures=[case for case in cases if case.status == "failed"][:MAX_LISTED],
        flaky=[case for case in cases if case.status == "flaky"][:MAX_LISTED],
        tool=Tool("0"),
        **defaults | fields,
    )
    run = Run(runs_folder / run_id, record)
    time.sleep(0.002)  # Ids sort by the millisecond.
    run.save()
    run.add_results(cases)
    return run
