"""The sample upstream, and a tour of torchrepro on it."""

import os
import shlex
import shutil
from typing import Any

from rich.rule import Rule

from torchrepro.bisect import questions
from torchrepro.cli.bisect import answer
from torchrepro.cli.results import Result, several
from torchrepro.cli.summary import show_run
from torchrepro.cli.terminal import Terminal
from torchrepro.cli.triage import show_triage
from torchrepro.engine.podman import why_unusable
from torchrepro.investigate.triage import triage
from torchrepro.model.run import Run
from torchrepro.sample import BASE_IMAGE, Sample, write_sample
from torchrepro.testing.nightly import build_then_test
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.state import locked
from torchrepro.workspace.context import Context


def sample_command(context: Context, terminal: Terminal) -> Result:
    assert context.request.directory
    sample = write_sample(context.request.directory)
    terminal.show(f"Wrote the sample upstream to {sample.path}. Its last nightly is red:")
    terminal.show(f"  torchrepro nightly --platform sample --upstream {shlex.quote(str(sample.path))} --categories cpu")
    return Result(0, {"path": str(sample.path), "nights": sample.nights, "culprits": sample.culprits})


def _choose_engine(context: Context, terminal: Terminal) -> str:
    if context.request.engine:
        terminal.show(f"The demo uses the {context.request.engine} engine, as asked.")
        return context.request.engine
    if problem := why_unusable(BASE_IMAGE):
        terminal.warn(f"The demo uses the host engine, which isolates nothing, because: {problem}")
        return "host"
    terminal.show("The demo uses podman.")
    return "podman"


def _night(context: Context, terminal: Terminal, sha: str, expected: Conclusion) -> list[Run]:
    night = context.derive(sha=sha)
    runs = []
    for run in build_then_test(night, ["cpu"], builds=True):
        raise_if_cancelled()
        runs.append(run)
        if run.record.conclusion != Conclusion.SUCCESS or run.record.category != "build":
            show_run(terminal, run)
    if (record := runs[-1].record).conclusion != expected or record.category == "build":
        raise InfraError(
            f"The demo's {record.category} run ended in {record.conclusion}.", f"Its logs are in {runs[-1].path}."
        )
    return runs


def demo_command(context: Context, terminal: Terminal) -> Result:
    """Exits 0 when it finds what was planted."""
    engine = _choose_engine(context, terminal)
    if engine == "host" and not shutil.which(os.environ.get("CXX", "c++")):
        raise InfraError("The host engine needs a C++ compiler, and there is none.", "Install g++ or clang.")
    terminal.quiet = True
    folder = context.home.state / "demo-upstream"
    with locked(folder, terminal.say):
        shutil.rmtree(folder, ignore_errors=True)
        sample = write_sample(folder)
        context = context.derive(platform="sample", upstream=str(folder), engine=engine)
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
    context = context.derive(test=(*(case.id for case in red.record.failures), sample.flaky_test), fresh=True)
    result = answer(context, terminal, questions.from_runs(context, [red]))
    raise_if_cancelled()
    findings: list[dict[str, Any]] = result.document["results"]
    return findings
