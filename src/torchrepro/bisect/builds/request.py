"""Take the question of a broken build from a run or from two ends, and answer it in a run with a record of its own."""

from collections.abc import Sequence
from dataclasses import replace

from torchrepro.answers.findings import Finding
from torchrepro.answers.stored import Blame, JobAnswers, NightAnswer, save_answers
from torchrepro.bisect.builds.finding import finding_of
from torchrepro.bisect.builds.prober import BuildProber, Tried
from torchrepro.bisect.builds.search import BuildAnswer, BuildSearch
from torchrepro.bisect.commits.builder import BisectBudget, OutOfTime
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.bisect.driver import BisectResult, conclusion_of
from torchrepro.bisect.ends import good_end, named_ends
from torchrepro.bisect.questions import Question, check_plain, context_for
from torchrepro.engine.base import Image
from torchrepro.images.build_folders import build_folder
from torchrepro.images.target import TargetBuilder, TargetSteps
from torchrepro.images.toolchain import ensure_toolchain, stored_toolchain
from torchrepro.model.listing import Rank
from torchrepro.model.plan import Needs, Step
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import BUILD, ImageIdentity, now
from torchrepro.model.run import Origin, Run
from torchrepro.options.runs import BisectOptions, CaseOptions
from torchrepro.probe.journal import Journal
from torchrepro.probe.trials import Target
from torchrepro.results.build_failure import BuildFailure, gist
from torchrepro.runner.recorder import Recorder, new_run
from torchrepro.store.lookup import find_runs
from torchrepro.store.runs import Query, RunStore
from torchrepro.triage.broken_build import BuildStreak, failed_step, failure_of, is_broken_build, toolchain_of
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.state import locked
from torchrepro.workspace.context import Context

# It stands for the build in a question, and is never run.
_THE_BUILD = Target(BUILD, Step(name=BUILD, kind="compile", image="", argv=(BUILD,), needs=Needs(timeout=1)))
_FOR_TESTS = (
    "--test",
    "--flaky",
    "--command",
    "--script",
    "--file",
    "--metric",
    "--good-image",
    "--bad-image",
    "--env",
)
_OUT_OF_BUDGET = "The budget ran out. The same command goes on from here."
_NO_COMPILES = "Only a compile can show a build's error, and --max-compiles allows none."


def choose_build(
    context: Context, run: str | None, category: str | None, wanted: CaseOptions, options: BisectOptions, is_asked: bool
) -> tuple[Context, Question] | None:
    """Make the question if the command line is about a build: by --build, or by naming a run whose build failed."""
    for_tests = [flag for flag in (*wanted.given(), *options.given(), *context.options.given()) if flag in _FOR_TESTS]
    if is_asked and for_tests:
        raise UsageError(
            f"With --build the check is the build itself, and {for_tests[0]} is for tests.", "Leave it out."
        )
    if is_asked and not run:
        _check_compiles(context)
        good, bad = named_ends(context, options)
        return context, Question(_THE_BUILD, BUILD, bad, good)
    if for_tests:
        return None
    runs = find_runs(context, run, BUILD if is_asked else category)
    broken = [one for one in runs if is_broken_build(one.record)]
    if not broken and is_asked:
        ended = runs[0].record.conclusion
        raise UsageError(f"The build of {run} ended in {ended}.", "Name one that failed, or give --good and --bad.")
    if not broken:
        return None
    if len(broken) > 1:
        platforms = ", ".join(one.record.platform for one in broken)
        raise UsageError(f"The build failed on {platforms}.", "Choose one with --platform.")
    if options.bad:
        raise UsageError("A run gives the bad commit.", "Leave out the run, or --bad.")
    context = context_for(context, broken)
    return context, question_of(context, broken[0], options)


def _check_compiles(context: Context) -> None:
    if supply_of(context).has_one_image:
        context.engine.require("build")
    if not supply_of(context).compiles:
        raise UsageError(
            f"The platform {context.config.name} installs published wheels, so it has no build to bisect.",
            "Use a platform that compiles. For a wheel that does not import, use --script.",
        )
    if context.options.untrusted:
        raise UsageError("A pull request's build cannot be bisected.", "Give --good and --bad, and no --untrusted.")


def question_of(context: Context, run: Run, options: BisectOptions) -> Question:
    """Make the question of a failed build. Its good end is the last build that succeeded."""
    check_plain(run)
    _check_compiles(context)
    index = failed_step(run)
    if index is not None and (step := run.record.steps[index]).name != step.kind:
        raise UsageError(
            f"PyTorch built in run {run.record.id}, and what failed is `{step.name}`.",
            "Check that package's pin under build.packages. Its build is not bisected.",
        )
    good = good_end(context, options)
    if good is None and (built := BuildStreak.of(context, run).last_good):
        good = End(built.record.sha, run=built)
    return Question(_THE_BUILD, BUILD, End(run.record.sha, run=run), good)


def failed_builds_of(context: Context, sha: str) -> list[Run]:
    """List this host's failed builds of a commit, newest first."""
    store = RunStore(context)
    listings = store.on_this_host(replace(Query.of_job(context.config, BUILD), sha=sha, suite_key=None))
    runs = (store.open(listing) for listing in listings if listing.rank == Rank.NO_IMAGE)
    return [
        run for run in runs if is_broken_build(run.record) and not run.provenance.why_partial(PartialReason.PATCHED)
    ]


def _toolchain(recorder: Recorder, bad: End) -> Image:
    """Find the toolchain on which the build failed. Failing that, take the one that the bad end gets today."""
    context = recorder.context
    wanted = toolchain_of(bad.run) if bad.run and bad.run.origin != Origin.UNTRUSTED else None
    image = stored_toolchain(context, wanted) if wanted else None
    image = image or (ensure_toolchain(recorder, bad.sha) or [None])[0]
    if image is None:
        raise InfraError(f"The toolchain of {bad.sha[:12]} could not be built. {recorder.record.steps[-1].message}")
    if wanted and image.id != wanted:
        note = (
            "The toolchain of that build is neither on this host nor in the registry, so another of its recipe is used."
        )
        recorder.record.differences.append(note)
        context.progress.warn(note)
    context.lease.note_image(image.id)
    return image


def _hint(context: Context, bad: str, stored: Sequence[Tried]) -> BuildFailure | None:
    """Find where the bad end failed before, which spares the whole build that would show it."""
    return stored[-1].sought if stored else next(map(failure_of, failed_builds_of(context, bad)), None)


def _search(recorder: Recorder, question: Question, budget: BisectBudget) -> Finding:
    context, bad, good = recorder.context, question.bad, question.good
    settings, toolchain = context.config.platform.build, _toolchain(recorder, bad)
    builder = TargetBuilder(TargetSteps(recorder, toolchain.id, settings))
    name = "broken-" + digest_of(toolchain.id, settings.command, settings.env, bad.sha)
    journal = Journal(context.home, name, Tried, context.options.fresh)
    prober = BuildProber(builder, budget, journal, bad.sha, {end.sha for end in (good, bad) if end})
    recorded = failure_of(bad.run) if bad.run else None
    hint = recorded or _hint(context, bad.sha, journal.earlier.get(bad.sha, ()))
    search = BuildSearch(prober, good.sha if good else None, recorded, hint)
    try:
        with locked(build_folder(context), context.progress.say):
            answer = search.run()
    except OutOfTime:
        answer = search.answer_so_far()
    if answer.verdict == "already-failing" and good and good.run:
        answer = _outside_the_sources(good.run, toolchain)
    return finding_of(search, answer)


def _outside_the_sources(built: Run, toolchain: Image) -> BuildAnswer:
    """Explain why a commit that once built has the error too."""
    then = f"{built.record.sha[:12]} built in run {built.record.id}"
    if toolchain_of(built) not in (None, toolchain.id):
        return BuildAnswer("environment", note=f"{then}, and has this error on the failed build's toolchain.")
    return BuildAnswer(
        "already-failing", note=f"{then}, so check the build's settings, the host and what it downloads."
    )


def bisect_build(context: Context, question: Question, budget: BisectBudget) -> BisectResult:
    """Search for the commit that broke a build. A fault of the host or a signal ends up in the record."""
    bad, good = question.bad, question.good
    CommitRange.between(context, (good or bad).sha, bad.sha)  # A wrong range is the user's error, and leaves no record.
    context.prepare_engine()
    recorder = Recorder(context, new_run(context, "bisect", bad.sha, ImageIdentity(ref=""), context.provenance))
    outcome = BisectResult(recorder.run, budget)
    with recorder.recording():
        if budget.max_compiles:
            outcome.findings = [_search(recorder, question, budget)]
        else:
            outcome.findings = [unsearched(question)]
        (finding,) = outcome.findings
        if finding.unfinished:
            budget.ran_out = True
            finding.notes.append(_OUT_OF_BUDGET if budget.max_compiles else _NO_COMPILES)
        recorder.record.conclusion, recorder.record.reason = conclusion_of(outcome.findings)
    return outcome


def keep_build_answer(context: Context, question: Question, findings: Sequence[Finding]) -> None:
    """Store a culprit with the builds that failed by it, where `report`, `history` and `investigate` look."""
    for finding in filter(Blame.of, findings):
        for run in [question.bad.run] if question.bad.run else failed_builds_of(context, finding.bad):
            if gist(failure_of(run).error) == gist(finding.message):
                since = BuildStreak.of(context, run).first.record.id
                answer = NightAnswer(finding=finding, since=since, found_in=run.record.id, checked_in=run.record.id)
                save_answers(context, run, JobAnswers(run=run.record.id, updated=now(), answers=[answer]))


def unsearched(question: Question) -> Finding:
    """Make the finding of a build that nothing has been tried for."""
    bad, good = question.bad, question.good
    return Finding(
        test=BUILD,
        scope=BUILD,
        verdict="inconclusive",
        good=good.sha if good else None,
        bad=bad.sha,
        message=failure_of(bad.run).error if bad.run else "",
        unfinished=True,
    )
