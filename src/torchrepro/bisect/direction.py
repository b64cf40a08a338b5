"""Check that the ends are in the right order, and make the command for the search the other way round."""

from collections.abc import Sequence
from dataclasses import replace

from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.ends import latest_good_end
from torchrepro.bisect.questions import Question
from torchrepro.model.record import BUILD
from torchrepro.options.runs import BisectOptions
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of


def bisect_line(context: Context, questions: Sequence[Question], options: BisectOptions) -> str:
    """Make the command line that asks these questions with these options."""
    if questions[0].category == BUILD:
        return line_of("bisect", *context.options.words(), "--build", *options.words())
    tests = [question.target.id for question in questions if question.target.step.kind != "command"]
    categories = {question.category for question in questions}
    category = ["--category", *categories] if len(categories) == 1 else []
    words = [*context.options.words(), *category, *options.words(), *(["--test", *tests] if tests else [])]
    return line_of("bisect", *words)


def with_ends_swapped(options: BisectOptions, question: Question, find_fix: bool) -> BisectOptions:
    assert question.good
    return replace(
        options,
        good=options.bad or question.bad.argument,
        bad=options.good or question.good.argument,
        good_image=options.bad_image,
        bad_image=options.good_image,
        find_fix=find_fix,
    )


def directed(context: Context, questions: Sequence[Question], options: BisectOptions) -> list[Question]:
    """Refuse ends in the wrong order. With --find-fix and no --good, first make the latest nightly the good end."""
    if options.find_fix and not options.good:
        latest = latest_good_end(context, questions[0].bad)
        questions = [replace(question, good=latest) for question in questions]
    if options.good or options.find_fix:
        _check_order(context, questions, options)
    return list(questions)


def _check_order(context: Context, questions: Sequence[Question], options: BisectOptions) -> None:
    good, bad = questions[0].good, questions[0].bad
    if good is None or good.sha == bad.sha:
        return
    commits = CommitRange.between(context, good.sha, bad.sha)
    if commits.steps_back != (0 if options.find_fix else commits.last):
        return
    as_given = replace(
        options, good=options.good or good.sha, bad=options.bad or bad.sha, find_fix=not options.find_fix
    )
    swapped = with_ends_swapped(options, questions[0], options.find_fix)
    for_a_fix, for_a_break = (swapped, as_given) if options.find_fix else (as_given, swapped)
    rule = "With --find-fix the bad" if options.find_fix else "The good"
    raise UsageError(
        f"The ends look swapped. {rule} commit must be the older one.",
        f"If it passed and now fails:\n  {bisect_line(context, questions, for_a_break)}\n"
        f"If it failed and now passes:\n  {bisect_line(context, questions, for_a_fix)}",
    )
