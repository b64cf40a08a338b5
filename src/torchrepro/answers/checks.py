"""Decide what a night's own search makes of the answer that it started from.

An earlier night's answer only guides. It counts for a night once a search with that night as its bad end has come to it
again. A search that gets less far, for want of time, a compile or a host on which the test fails, leaves it unchecked.
"""

from msgspec.structs import replace

from torchrepro.answers.findings import PYTORCH, Finding
from torchrepro.answers.stored import NightAnswer
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.model.run import Run
from torchrepro.triage.timeline import Timeline
from torchrepro.util.errors import TorchreproError
from torchrepro.workspace.context import Context


def holds(context: Context, sha: str, commit: str) -> bool:
    """Tell whether the history of `sha` has this commit. If git cannot tell, it is taken to."""

    def ask() -> bool:
        try:
            return context.mirror.has_in_history(sha, commit)
        except TorchreproError:
            return True

    return sha == commit or context.workspace.once(("holds", context.upstream, sha, commit), ask)


def is_of_history(context: Context, finding: Finding, sha: str) -> bool:
    """Tell whether a finding can be about `sha`. A rewrite of the history may have taken its commits."""
    if finding.repository != PYTORCH or holds(context, sha, finding.bad):
        return True
    return bool(finding.commits) and not finding.backwards and holds(context, sha, finding.commits[-1])


def says_less(context: Context, run: Run, new: Finding, known: NightAnswer) -> bool:
    """Tell whether a search got less far than the answer that is known, and found nothing against it."""
    old, info = known.finding, VERDICTS[new.verdict]
    is_unchecked = known.is_unchecked(run)
    if not known.names_cause or not (is_unchecked or new.unfinished):
        return False
    if not info.is_partial:
        # The records show a pass and then a failure, so if this host sees either alone, it cannot judge.
        return not info.is_proved and new.verdict != "flaky"
    if new.commits == old.commits and new.verdict == old.verdict:
        return False
    if VERDICTS[old.verdict].is_proved:  # Only a commit that came after its proof can have taken its place.
        is_of_pytorch = old.repository == new.repository == PYTORCH
        return not (new.commits and is_of_pytorch) or holds(context, old.bad, new.commits[0])
    return new.verdict != "suspect" and set(old.commits) <= set(new.commits)


def renewed(context: Context, run: Run, finding: Finding, before: NightAnswer) -> NightAnswer:
    """Make the answer that a search of `run` gives, in place of the one that it started from."""
    old = before.finding
    good = finding.good or (old.good if old.repository == finding.repository else None)
    finding = replace(finding, test=old.test, variant=old.variant, good=good)
    answer = NightAnswer(finding=finding, since=before.since, found_in=before.found_in)
    if VERDICTS[finding.verdict].is_answer or not finding.unfinished:
        answer.checked_in = run.record.id
    if (finding.verdict, finding.commits) != (old.verdict, old.commits):
        answer.found_in = run.record.id
        if finding.commits and answer.names_cause and not finding.backwards and finding.repository == PYTORCH:
            answer.since = _first_night_with(context, run, finding.commits[0], before.since)
    return answer


def _first_night_with(context: Context, run: Run, commit: str, since: str) -> str:
    """Find where the streak of this commit starts. If its first night lacks the commit, that was another break."""
    first = run.record.id
    timeline = context.workspace.once(("timeline", first), lambda: Timeline.before(context, run, with_own_commit=True))
    for night in timeline.nights() if since != first else ():
        if night.record.id < since:
            break
        if not holds(context, night.record.sha, commit):
            return first
        first = night.record.id
    return since
