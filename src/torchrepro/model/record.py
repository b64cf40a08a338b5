"""The run record, run.json: what ran, where, and how it ended.

A new key needs a default, so that older records still open. Choose the default that trusts such a record least.
"""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from torchrepro.model.fields import Name
from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.plan import InputName, Step
from torchrepro.model.provenance import Provenance
from torchrepro.util.errors import Conclusion

FORMAT = 1
MAX_LISTED = 1000  # Of failed and of flaky cases in run.json. results.jsonl has them all.
MAX_SHARDS = 256
UNKNOWN_COMMIT = "unknown"
BUILD = "build"  # The category of a build's record.
CHECK = "script"  # And that of the command `run`.

RUN_ID_PATTERN = r"[0-9]{8}-[0-9]{6}-[0-9a-f]{8}"
RunId = Annotated[str, Meta(pattern=rf"\A{RUN_ID_PATTERN}\Z")]
GROUP_PATTERN = rf"{RUN_ID_PATTERN}|actions-[0-9]{{1,20}}|shards-[0-9a-f]{{16}}"
Group = Annotated[str, Meta(pattern=rf"\A(?:{GROUP_PATTERN})\Z")]
CommitId = Annotated[str, Meta(pattern=rf"\A(?:[0-9a-f]{{40}}|{UNKNOWN_COMMIT})\Z")]
Digest = Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
Moment = Annotated[datetime, Meta(tz=True)]
TorchKind = Literal["release", "nightly", "wheel", "environment", "image"]
Purpose = Literal["ci", "plan", "repro", "bisect"]
Attempt = Literal["passed", "failed", "skipped", "crashed", "timed-out"]
Status = Literal["passed", "failed", "skipped", "flaky"]
Outcome = Literal[
    "not-run", "running", "passed", "empty", "failed", "timed-out", "killed", "error", "cancelled", "retried"
]


def now() -> datetime:
    return datetime.now(UTC)


class Counts(Struct, frozen=True):
    """The number of test cases with each status. No case is counted twice."""

    passed: int = 0
    failed: int = 0
    skipped: int = 0
    flaky: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.passed + other.passed,
            self.failed + other.failed,
            self.skipped + other.skipped,
            self.flaky + other.flaky,
        )

    def __sub__(self, other: "Counts") -> "Counts":
        return self + Counts(-other.passed, -other.failed, -other.skipped, -other.flaky)

    @property
    def executed(self) -> int:
        return self.passed + self.failed + self.flaky

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {status}" for status, count in msgspec.structs.asdict(self).items())


class Case(Struct, omit_defaults=True, gc=False):
    """One test's result. A file that fails outside any test case has the file's path as its id."""

    id: str
    status: Status
    attempts: tuple[Attempt, ...]
    step: int
    seconds: float = 0.0
    message: str = ""
    variant: str = ""  # The distributed backend, where run_test.py repeats a file for each.
    details: str = ""
    passed_alone: bool = False  # It failed with its file, and passed at once in a process of its own.
    disputed: bool = False  # Only the XML says that it failed. A test may have started it, and meant it to.
    xfail: bool = False  # It ran and failed as expected, which counts as skipped.
    # Which of its error's numbers differed between attempts, by position. None unless it failed in two processes.
    varying: tuple[int, ...] | None = None

    @property
    def key(self) -> str:
        return case_key(self.id, self.variant)


def case_key(test: str, variant: str) -> str:
    """Join a test's id and its distributed backend into a key that is unique within a run."""
    return f"{test} {variant}" if variant else test


class StepRecord(Step, frozen=True, kw_only=True):
    """A step, with how it ended."""

    command: str = ""  # For display only: a replay renders the typed fields again.
    outcome: Outcome = "not-run"
    exit_code: int | None = None
    started: Moment | None = None
    duration: float = 0.0
    counts: Counts = Counts()
    unreported: int = 0  # Cases that were collected but have no result, as after a crash.
    message: str = ""
    hints: tuple[str, ...] = ()
    summary: str = ""
    gpus: tuple[str, ...] = ()  # Those that it ran on, each by its UUID or device node.
    lost_gpu: bool = False  # One of them was gone when it ended, so its skips may be false.
    withheld: bool = False  # Its command had a secret, or a URL's login or query, which the record lacks.

    @classmethod
    def of(cls, step: Step) -> Self:
        return cls(**msgspec.structs.asdict(step))

    @property
    def is_finished(self) -> bool:
        """Tell whether the step has a result, good or bad, that is PyTorch's doing and not the host's."""
        return self.outcome in ("passed", "empty", "failed", "timed-out") and not self.lost_gpu

    @property
    def ran_out_of_time(self) -> bool:
        """Tell whether the step timed out. A build step that does has the outcome `error`."""
        return self.outcome == "timed-out" or (self.exit_code is None and self.duration >= self.needs.timeout)

    def planned(self) -> Step:
        """Return the step without its results, to run it again."""
        return Step(**{name: getattr(self, name) for name in Step.__struct_fields__})


class InstalledTorch(Struct, frozen=True, kw_only=True):
    """What --torch named, and what it takes to install the same again."""

    kind: TorchKind
    name: str  # For --torch.
    version: str
    build: str  # Such as CUDA 13.0.
    python: str
    pip: tuple[str, ...] = ()  # As asked for.
    pins: tuple[str, ...] = ()  # All that was installed.
    present: tuple[str, ...] = ()  # All that an environment had, with those.
    for_tests: bool = False


class ImageIdentity(Struct, frozen=True, kw_only=True):
    """The image that a run built or tested."""

    ref: str
    id: Annotated[str, Meta(pattern=r"\A(?:[0-9a-f]{64})?\Z")] = ""
    digest: Digest | None = None  # In the registry; a local digest would not pull.
    repository: str | None = None
    toolchain: str | None = None
    layer: dict[str, str] = {}  # What a suite added: its commit, and the SHA-256 of each package and library.
    wheel: str | None = None  # What it was made from, if not from a compile.
    torch: InstalledTorch | None = None

    def is_same(self, image_id: str, digests: Iterable[str | None]) -> bool:
        """Tell whether that is this image. Docker with containerd's store takes an image's digest for its id."""
        theirs = {digest.rpartition(":")[2] for digest in digests if digest}
        return self.id in (image_id, *theirs) or self.digest == f"sha256:{image_id}"


class Tool(Struct, frozen=True):
    """The version and commit of the torchrepro that made a run."""

    version: str
    commit: str | None = None


class Host(Struct, frozen=True, kw_only=True):
    """The facts about a host that can change a result. A replay compares them with its own."""

    engine: str = ""
    engine_version: str = ""
    isolated: bool = True
    rootless: bool = False
    selinux: bool = False
    kernel: str = ""
    machine: str = ""
    cpu: str = ""
    cpu_features: tuple[str, ...] = ()
    ulimits: str = ""
    cpus: int = 0
    memory: int = 0
    gpus: tuple[str, ...] = ()  # The models of those that the run was given.
    driver: str = ""
    # None is from a release that did not keep the key.
    secrets: tuple[str, ...] | None = None  # The names of those that the tests were given.
    variables: tuple[str, ...] | None = None  # NAME=value, for those of the host's that can change a test's result.


class WorkflowRun(Struct, frozen=True):
    """The GitHub Actions run that made a record."""

    name: str
    url: str
    id: str
    attempt: str
    job_id: str | None = None  # GitHub's check run id of the job that has the log.


class CompilerCache(Struct, frozen=True):
    """How often a build found its objects in the compiler cache."""

    hits: int
    misses: int


class PlannedJob(Struct, frozen=True, omit_defaults=True):
    """A test job that a call was going to run."""

    category: Name
    platform: Name | None = None  # Where the call named one.


class Request(Struct, frozen=True):
    """The command and options behind a run, for --resume. The runs that resume it have the same."""

    id: RunId
    command: str
    categories: tuple[str, ...]
    options: dict[str, tuple[str, ...]]  # By name, the words that give each.
    withheld: tuple[str, ...]  # The options whose address had a login or a query, which the words lack.
    config: str  # A hash.


class Header(Struct, kw_only=True):
    """The part of a record that says which run it is. It is far quicker to read than the whole."""

    format: int
    id: RunId
    group: Group  # Shared by the runs of one nightly.
    call: RunId | None = None  # Shared by the runs of one call, whose shards may each join another group.
    # The test jobs that the call was going to run, so that one which never started counts against it.
    planned_jobs: tuple[PlannedJob, ...] = msgspec.field(default=(), name="due")
    purpose: Purpose = "ci"
    scheduled: bool = False
    platform: Name
    suite: Name | None = None  # Unless it is the platform's own.
    category: Name
    sha: CommitId
    image: ImageIdentity
    # These ten are read and written as `provenance`. None is from a release that did not keep the key.
    filtered: bool = False
    edited: tuple[str, ...] = ()
    patches: tuple[InputName, ...] = ()
    extra_env: tuple[str, ...] = ()
    replay_of: RunId | None = None
    foreign: bool | None = None
    untrusted: bool = False
    sha_unverified: bool = msgspec.field(default=False, name="sha_asserted")
    image_supplied: bool | None = None
    upstream: str | None = None

    @property
    def provenance(self) -> Provenance:
        """Gather the provenance. A key that an old record lacks gets the less trusting value."""
        foreign = self.foreign if self.foreign is not None else self.replay_of is not None
        image_supplied = self.image_supplied if self.image_supplied is not None else self.category != BUILD
        return Provenance(
            filtered=self.filtered,
            edited=self.edited,
            patches=self.patches,
            extra_env=self.extra_env,
            replay_of=self.replay_of,
            foreign=foreign,
            untrusted=self.untrusted,
            sha_unverified=self.sha_unverified and bool(self.image.id),
            image_supplied=image_supplied,
            upstream=self.upstream,
        )

    @provenance.setter
    def provenance(self, provenance: Provenance) -> None:
        for name, value in msgspec.structs.asdict(provenance).items():
            setattr(self, name, value)


class Record(Header, kw_only=True):
    """The whole of run.json. It is written before the first step, and kept up to date by a `StepSaver`."""

    conclusion: Conclusion
    reason: str = ""
    tier: str = ""
    workflow_run: WorkflowRun | None = None
    shard: tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1, le=MAX_SHARDS)]] | None = None
    plan: str = ""  # A hash of the whole plan, which the shards of one job must agree on.
    estimates: tuple[float, ...] = ()
    side_by_side: int = 1
    earlier_side_by_side: tuple[int, ...] = ()  # Of the runs that it resumes.
    shards: int = 1
    merged_from: tuple[RunId, ...] = ()  # The shards that this record adds up.
    registry: str | None = None
    config_dir: str | None = None  # That of --config-dir, on the host that made it.
    started: Moment
    finished: Moment | None = None
    counts: Counts = Counts()
    failures: list[Case] = []
    flaky: list[Case] = []
    reproduce: str = ""
    notes: list[str] = []
    differences: list[str] = []  # Of a replay: how it was not exact.
    note_kinds: dict[str, str] = {}  # By the text of a note or a difference, its `NoteKind`, if it has one.
    absent: tuple[str, ...] = ()
    too_few_gpus: bool = False
    compiler_cache: CompilerCache | None = None
    inputs: dict[InputName, str] = {}  # File name to SHA-256.
    steps: list[StepRecord] = []
    request: Request | None = None
    resumed_from: RunId | None = None  # The run whose finished steps it took over.
    edits: str = ""  # A hash of what --src laid over the image.
    tool: Tool
    host: Host
    other_hosts: tuple[Host, ...] = ()  # Of shards that ran elsewhere, or as it was before the run was resumed.

    @property
    def is_build(self) -> bool:
        # Earlier releases let a suite name a category so.
        return self.category == BUILD and not any(step.kind == "tests" for step in self.steps)

    @property
    def missed_gpu(self) -> bool:
        """Tell whether the GPU count after the tests failed, so that their results prove nothing."""
        if not self.steps:
            return False
        last = self.steps[-1]
        return last.kind == "gpu-count" and last.outcome == "error" and last.exit_code in (0, 1)

    @property
    def is_red(self) -> bool:
        """Tell whether the run saw PyTorch fail, even if it then ended in an error."""
        return self.conclusion == Conclusion.FAILURE or bool(self.counts.failed)

    @property
    def is_unfinished(self) -> bool:
        """Tell whether resuming could change the conclusion. It could not if every step has finished."""
        if self.conclusion == Conclusion.ERROR:
            is_settled = self.missed_gpu or all(step.is_finished for step in self.steps)
            return self.is_build or not self.image.id or not is_settled
        return self.conclusion in (Conclusion.CANCELLED, Conclusion.RUNNING)

    def add_notes(self, notes: Iterable[Note]) -> None:
        self.notes += self._keep_kinds(notes)

    def add_differences(self, differences: Iterable[Note]) -> None:
        self.differences += self._keep_kinds(differences)

    def _keep_kinds(self, notes: Iterable[Note]) -> list[str]:
        """Store the notes' kinds, and return their texts."""
        kinds = dict(notes)
        self.note_kinds = self.note_kinds | {text: kind for text, kind in kinds.items() if kind}
        return list(kinds)

    def notes_of_kind(self, kind: NoteKind) -> list[str]:
        """Return the notes and differences of this kind."""
        return [text for text in (*self.notes, *self.differences) if self.note_kinds.get(text) == kind]

    def list_cases(self, cases: Iterable[Case]) -> None:
        """Add the failed and flaky cases to the record's own lists, without their tracebacks."""
        for case in cases:
            listed = {"failed": self.failures, "flaky": self.flaky}.get(case.status)
            if listed is not None and len(listed) < MAX_LISTED:
                listed.append(replace(case, details=""))

    def cancel_as_killed(self) -> None:
        """Close a running record whose process is dead."""
        self.conclusion, self.reason = Conclusion.CANCELLED, "torchrepro was killed before the run ended."
        self.end_running_steps("cancelled")

    def end_running_steps(self, outcome: Outcome) -> None:
        self.steps = [replace(step, outcome=outcome) if step.outcome == "running" else step for step in self.steps]
