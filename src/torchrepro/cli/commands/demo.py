"""The command demo: a tour of torchrepro on the sample."""

import os
import shutil
from dataclasses import replace
from typing import Any

from rich.rule import Rule

from torchrepro.bisect import questions
from torchrepro.cli.commands.bisect import answer
from torchrepro.cli.commands.triage import show_triage
from torchrepro.cli.results import Result, several
from torchrepro.cli.summary import show_run
from torchrepro.cli.terminal import Terminal
from torchrepro.engine.podman import why_unusable
from torchrepro.investigate.triage import triage
from torchrepro.model.run import Run
from torchrepro.options.investigation import BisectOptions, CaseOptions
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.sample import BASE_IMAGE, Sample, write_sample
from torchrepro.testing.nightly import build_then_test
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.state import locked
from torchrepro.workspace.context import Context


def _choose_engine(options: WorkspaceOptions, terminal: Terminal) -> str:
    if options.engine:
        terminal.show(f"The demo uses the {options.engine} engine, as asked.")
        return options.engine
    if problem := why_unusable(BASE_IMAGE):
        terminal.warn(f"The demo uses the host engine, which isolates nothing, because: {problem}")
        return "host"
    terminal.show("The demo uses podman.")
    return "podman"


def _night(context: Context, terminal: Terminal, sha: str, expected: Conclusion) -> list[Run]:
    night = context.for_commit(sha)
    runs = []
    for run in build_then_test(night, ["cpu"], BuildOptions(), PlanOptions(), RunOptions(build=True)):
        raise_if_cancelled()
        runs.append(run)
        if run.record.conclusion != Conclusion.SUCCESS or not run.record.is_build:
            show_run(terminal, run)
    if (record := runs[-1].record).conclusion != expected or record.is_build:
        raise InfraError(
            f"The demo's {record.category} run ended in {record.conclusion}.", f"Its logs are in {runs[-1].path}."
        )
    return runs


def run(context: Context, terminal: Terminal) -> Result:
    """Exits 0 when it finds what was planted."""
    engine = _choose_engine(context.options, terminal)
    if engine == "host" and not shutil.which(os.environ.get("CXX", "c++")):
        raise InfraError("The host engine needs a C++ compiler, and there is none.", "Install g++ or clang.")
    terminal.quiet = True
    folder = context.home.state / "demo-upstream"
    with locked(folder, terminal.say):
        shutil.rmtree(folder, ignore_errors=True)
        sample = write_sample(folder)
        context = context.using(WorkspaceOptions(platform="sample", upstream=str(folder), engine=engine))
        terminal.show(Rule("Yesterday's nightly of a small stand-in for PyTorch"))
        _night(context, terminal, sample.nights[-2], Conclusion.SUCCESS)
        terminal.show(Rule("Tonight's nightly"))
        red = _night(context, terminal, sample.nights[-1], Conclusion.FAILURE)
        findings = _investigate(context, terminal, sample, red[-1])
    planted = {test: ("culprit", [commit]) for test, commit in sample.culprits.items()}
    planted |= {sample.flaky_test: ("flaky", [])}
    if {finding["test"]: (finding["verdict"], finding["commits"]) for finding in findings} != planted:
        raise InfraError("The demo did not find what was planted.", f"Its logs are in {context.home.runs}.")
    terminal.show("", "Those are the two commits and the flaky test that were planted.", style="green")
    return Result(0, several(red) | {"engine": engine, "results": findings})


def _investigate(context: Context, terminal: Terminal, sample: Sample, red: Run) -> list[dict[str, Any]]:
    terminal.show(Rule("torchrepro triage"))
    show_triage(terminal, triage(context, red))
    terminal.show(Rule("torchrepro bisect"))
    # The flaky test fails on only half of the nights, so it is named.
    wanted = CaseOptions(test=(*(case.id for case in red.record.failures), sample.flaky_test))
    context, options = context.using(replace(context.options, fresh=True)), BisectOptions()
    result = answer(context, terminal, questions.from_runs(context, [red], options, wanted), options)
    raise_if_cancelled()
    findings: list[dict[str, Any]] = result.document["results"]
    return findings
