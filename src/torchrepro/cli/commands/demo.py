"""The `demo` command: build, test, triage and bisect the sample."""

import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import msgspec

from torchrepro.answers.findings import Finding
from torchrepro.bisect import questions
from torchrepro.cli.commands.bisect import search, write_findings
from torchrepro.cli.commands.triage import show_suspects, show_tests
from torchrepro.cli.results import Result, several
from torchrepro.cli.summary import show_commands, show_run, show_verdict
from torchrepro.cli.terminal import Terminal, in_words
from torchrepro.engine.choice import container_engine, engine_named
from torchrepro.engine.container import ContainerEngine
from torchrepro.engine.container_line import Policy
from torchrepro.model.record import Counts
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions, CaseOptions
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.report.wording import cost, meaning
from torchrepro.sample import BASE_IMAGE, Sample, write_sample
from torchrepro.testing.nightly import build_then_test
from torchrepro.triage.triage import triage
from torchrepro.upstream.git import Git
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.state import locked
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of

_UPSTREAM = "demo-upstream"


def _choose_engine(options: WorkspaceOptions, terminal: Terminal) -> str:
    if options.engine:
        terminal.show(f"The demo uses the {options.engine} engine, as asked.")
        return options.engine
    name = container_engine() or "podman"
    engine = engine_named(name, Path(), Policy())
    problem = engine.why_unusable(BASE_IMAGE) if isinstance(engine, ContainerEngine) else f"{name} cannot build."
    if problem:
        terminal.warn(f"The demo uses the host engine, which isolates nothing, because: {problem}")
        return "host"
    terminal.show(f"The demo uses {name}.")
    return name


def _upstream(context: Context) -> Sample:
    """Write the sample into the state folder. One with new commits, or anything else of its name, is left alone."""
    fresh = write_sample(context.lease.scratch / _UPSTREAM)
    names = (_UPSTREAM if number == 1 else f"{_UPSTREAM}-{number}" for number in count(1))
    folders = (context.home.state / name for name in names)
    folder = next(path for path in folders if not os.path.lexists(path) or _refs(path) == _refs(fresh.path))
    if not folder.exists():
        shutil.move(fresh.path, folder)
    return replace(fresh, path=folder)


def _refs(repository: Path) -> str:
    return Git(repository).attempt("show-ref", "--head").text if (repository / ".git").is_dir() else ""


def _night(context: Context, terminal: Terminal, sha: str, expected: Conclusion) -> list[Run]:
    """Build and test one night, and check that it ends as expected."""
    runs = []
    with terminal.briefly():
        for run in build_then_test(
            context.for_commit(sha), ["cpu"], BuildOptions(), PlanOptions(), RunOptions(build=True)
        ):
            raise_if_cancelled()
            runs.append(run)
    record = runs[-1].record
    if record.conclusion != expected or record.is_build:
        show_run(terminal, runs[-1])
        raise InfraError(
            f"The demo's {record.category} run ended in {record.conclusion}.", f"Its logs are in {runs[-1].path}."
        )
    show_verdict(terminal, record)
    return runs


def run(context: Context, terminal: Terminal) -> Result:
    """Run the demo. It exits 0 when it finds what was planted."""
    engine = _choose_engine(context.options, terminal)
    if engine == "host" and not shutil.which(os.environ.get("CXX", "c++")):
        raise InfraError("The host engine needs a C++ compiler, and there is none.", "Install g++ or clang.")
    terminal.quiet = True
    with locked(context.home.state / _UPSTREAM, terminal.say):
        sample = _upstream(context)
        context = context.using(WorkspaceOptions(platform="sample", upstream=str(sample.path), engine=engine))
        _chapter(terminal, "1. Build and test yesterday's nightly of a small stand-in for PyTorch")
        _night(context, terminal, sample.nights[-2], Conclusion.SUCCESS)
        _chapter(terminal, "2. Build and test tonight's")
        red = _night(context, terminal, sample.nights[-1], Conclusion.FAILURE)
        _chapter(terminal, "3. triage: what is new?")
        found = triage(context, red[-1])
        show_tests(terminal, found)
        show_suspects(terminal, [found])
        _chapter(terminal, "4. bisect: which commits did it?")
        findings = _bisect(context, terminal, sample, red[-1])
    planted = {test: ("culprit", [commit]) for test, commit in sample.culprits.items()}
    planted |= {sample.flaky_test: ("flaky", [])}
    if {finding.test: (finding.verdict, finding.commits) for finding in findings} != planted:
        raise InfraError("The demo did not find what was planted.", f"Its logs are in {context.home.runs}.")
    terminal.show("", "Those are the two commits and the flaky test that were planted.", style="green")
    show_commands(terminal, "To see the failures again for yourself:", line_of("repro", red[-1].record.id))
    return Result(0, several(red) | {"engine": engine, "results": msgspec.to_builtins(findings)})


def _chapter(terminal: Terminal, title: str) -> None:
    terminal.show("", title, style="bold cyan")


def _bisect(context: Context, terminal: Terminal, sample: Sample, red: Run) -> list[Finding]:
    # The flaky test fails on only half of the nights, so it is named.
    wanted = CaseOptions(test=(*(case.id for case in red.record.failures), sample.flaky_test))
    context, options = context.using(replace(context.options, fresh=True)), BisectOptions()
    with terminal.briefly():
        outcome = search(context, terminal, questions.from_runs(context, [red], options, wanted), options)
    write_findings(context, outcome)
    raise_if_cancelled()
    for finding in outcome.findings:
        terminal.show(f"{finding.verdict}: {finding.test}", style="bold")
        terminal.tell(f"  {meaning(finding)}")
        for commit in finding.details:
            terminal.show(f"  {commit.sha[:12]} {commit.subject}", style="green")
        for seen in finding.evidence:
            counts = in_words(Counts(passed=seen.passed, failed=seen.failed))
            terminal.show(f"    {counts or seen.other} at {seen.where}", style="dim")
    terminal.show(cost(outcome.budget.compiles, outcome.budget.probes))
    return outcome.findings
