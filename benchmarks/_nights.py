"""Records and culprits of made-up nights, with noise in their times and faults that `history` must find."""

import hashlib
import math
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.stored import JobAnswers, NightAnswer
from torchrepro.model.plan import Needs
from torchrepro.model.record import FORMAT, MAX_LISTED, Case, Counts, Host, ImageIdentity, Record, StepRecord, Tool
from torchrepro.model.run import Run
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import write_atomically

FILES = 600
_START = datetime(2026, 1, 1, 4, tzinfo=UTC)
_OPERATORS = ("addmm", "softmax", "conv2d", "cumsum", "layer_norm", "scatter_add", "linalg_svd", "gather", "topk")
_CHECKS = ("variant_consistency_eager", "noncontiguous_samples", "forward_mode_AD", "python_ref_torch_fallback")
_DTYPES = ("float32", "float16", "bfloat16", "complex64", "int64")
_MESSAGE = "AssertionError: Tensor-likes are not close!"
_FRAME = '  File "/pytorch/torch/testing/_internal/common_utils.py", line {}, in wrapper\n    method(*args, **kwargs)\n'


def commit_of(night: float) -> str:
    return hashlib.sha1(str(night).encode()).hexdigest()


def culprit_of(night: int) -> str:
    return commit_of(night - 0.5)


def _run_id(night: int) -> str:
    return f"{_START + timedelta(days=night):%Y%m%d-%H%M%S}-{night:08x}"


def _answer(test: str, night: int) -> NightAnswer:
    commit = CommitInfo(culprit_of(night), "A", "Vectorise the inner loop", f"https://example.com/pull/{1000 + night}")
    evidence = [Observation(commit_of(night - probe / 10), True, 3, 0, 0) for probe in range(8)]
    finding = Finding(test=test, verdict="culprit", details=[commit], bad=commit_of(night), evidence=evidence)
    return NightAnswer(finding=finding, since=_run_id(night))


@dataclass
class MadeUpNights:
    nights: int
    cases: int
    ids: list[str] = field(init=False)
    # By the test's number, the night on which it began.
    broken: dict[int, int] = field(init=False)
    slower: dict[int, int] = field(init=False)

    def __post_init__(self) -> None:
        chance = random.Random(0)
        self.ids = [
            f"test/test_area_{self._file(number)}.py::TestCommonCUDA::test_{chance.choice(_CHECKS)}_"
            f"{chance.choice(_OPERATORS)}_{number}_cuda_{chance.choice(_DTYPES)}"
            for number in range(self.cases)
        ]
        self._seconds = [chance.lognormvariate(-3, 2) for _ in self.ids]  # One in eight takes over half a second.
        pool = chance.sample(range(self.cases), self.cases)
        long = [number for number in pool[self.cases // 2 :] if self._seconds[number] > 1]
        self.slower = {number: chance.randrange(10, self.nights - 5) for number in long[:100]}
        self._two_speeds = set(long[100:600])  # Three times as slow on one night in five, as with a cold cache.
        self.broken = {number: chance.randrange(1, self.nights) for number in pool[:300]}
        self._flaky = {number: chance.uniform(0.01, 0.3) for number in pool[300:2300]}
        self._skipped = set(pool[2300 : 2300 + self.cases // 5])

    def _file(self, number: int) -> int:
        return number * FILES // self.cases

    def _case(self, number: int, night: int, pace: float, chance: random.Random) -> Case:
        test, step = self.ids[number], self._file(number)
        if number in self._skipped:
            return Case(test, "skipped", ("skipped",), step)
        # One night, a tenth of all tests fail.
        if night >= self.broken.get(number, math.inf) or (night == self.nights // 2 and step < FILES // 10):
            details = "".join(_FRAME.format(chance.randrange(5000)) for _ in range(15 if number in self.broken else 0))
            return Case(test, "failed", ("failed",) * 3, step, message=_MESSAGE, details=details)
        if number in self._flaky and chance.random() < self._flaky[number]:
            return Case(test, "flaky", ("failed", "passed"), step, message=_MESSAGE)
        pace *= 2 if night >= self.slower.get(number, math.inf) else 1
        pace *= 3 if number in self._two_speeds and chance.random() < 0.2 else 1
        return Case(test, "passed", ("passed",), step, round(self._seconds[number] * pace * chance.gauss(1, 0.15), 3))

    def write(self, home: Path, night: int) -> Run:
        chance, started = random.Random(night), _START + timedelta(days=night)
        # Every tenth night is twice as slow, and so are the last three.
        pace = chance.gauss(1, 0.1) * (2 if night % 10 == 0 or night >= self.nights - 3 else 1)
        # Twenty tests are new each night, and on one night in three a file is not run.
        absent = chance.randrange(3 * FILES) if night < self.nights - 1 else -1
        new = set(sorted(self._skipped)[: 20 * (self.nights - 1 - night)])
        numbers = (number for number in range(self.cases) if self._file(number) != absent and number not in new)
        cases = [self._case(number, night, pace, chance) for number in numbers]
        counts = Counts(*(sum(case.status == status for case in cases) for status in Counts.__struct_fields__))
        step = {"kind": "tests", "image": "image", "argv": ("python",), "needs": Needs(timeout=60), "outcome": "passed"}
        run_id = _run_id(night)
        record = Record(
            format=FORMAT,
            id=run_id,
            group=run_id,
            scheduled=True,
            foreign=False,
            platform="sample",
            category="sgpu",
            sha=commit_of(night),
            image=ImageIdentity(ref="image", id="1" * 64),
            conclusion=Conclusion.FAILURE if counts.failed else Conclusion.SUCCESS,
            started=started,
            counts=counts,
            failures=[case for case in cases if case.status == "failed"][:MAX_LISTED],
            steps=[StepRecord(name=f"test_area_{n}", test=f"test_area_{n}", **step) for n in range(FILES)],  # type: ignore[arg-type]
            tool=Tool("0"),
            host=Host(engine="podman"),
        )
        run = Run(home / "runs" / run_id, record)
        run.save()
        run.add_results(cases)
        broken = [_answer(self.ids[number], since) for number, since in self.broken.items() if since <= night]
        answers = JobAnswers(run=run_id, updated=started, answers=broken)
        write_atomically(home / f"answers/{run_id}.json", msgspec.json.encode(answers))
        return run
