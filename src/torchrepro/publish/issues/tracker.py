"""Open, update and close a repository's issues after a night. Each culprit has one, and a suspect has none.

An issue is closed once each of its tests has passed at the first attempt, on the same or a later commit. A test that is
skipped, removed or not run has not passed. It is reopened if the tests fail again and the same culprit is named. A
build counts as one test.

A test also leaves its issue when a night proves another cause, or when a rewritten history drops the commit.
An answer that has not been checked against the night changes nothing.

Only a full run counts, and only if it is scheduled or of a commit on main. An issue is known by its hidden first line,
and trusted only if a bot or a member of the repository opened it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import reduce
from typing import Literal

from msgspec import Struct

from torchrepro.github.issues import Issue, IssueClient
from torchrepro.publish.issues.body import TrackedCulprit, body_of, commit_in, read_body, title_of
from torchrepro.publish.issues.progress import JobEvidence, after_night, first_state, joined
from torchrepro.report.digest import BlamedCommit
from torchrepro.report.model import Report
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import web_for_publishing

Action = Literal["opened", "updated", "closed", "reopened", "unchanged", "duplicate"]
# A closed issue is looked for this far back from the night on which its culprit first showed.
_LOOK_BACK = timedelta(days=30)


class FiledIssue(Struct, frozen=True):
    """What was done to a culprit's issue."""

    commit: str
    number: int
    url: str
    action: Action


def file_issues(context: Context, report: Report, repository: str) -> Iterator[FiledIssue]:
    """Update the issues, and yield each as it is done, so that a later error hides none of them."""
    night = []
    for run, _ in report.jobs:
        if run.is_missing or run.record.purpose != "ci":
            continue
        upstream = (run.record.upstream or "").lower().rstrip("/").removesuffix(".git")
        if upstream.replace(":", "/").endswith(f"/{repository.lower()}"):
            raise UsageError(f"{repository} is the upstream, where nothing is filed.", "Name a repository of your own.")
        if partial := run.provenance.why_partial():
            context.progress.warn(f"Run {run.record.id} {partial[0]}, so it opens and closes no issue.")
        elif not (run.record.scheduled or run.record.sha in context.for_run(run).mirror.ancestors("main")):
            context.progress.warn(f"Run {run.record.id} is not of a commit on main, so it opens and closes no issue.")
        else:
            answers = next((job.answers for job in report.digest.jobs if job.run is run), {})
            night.append(JobEvidence(context, run, answers))
    client = IssueClient(web_for_publishing(context, report.jobs[-1][0]), repository, context.options.config_dir)
    if night:
        runs = [evidence.run for evidence in night]
        culprits = [commit for commit in report.digest.culprits if any(test.run in runs for test in commit.tests)]
        yield from _Tracker(context, client, night, {commit.blame.commit: commit for commit in culprits}).update()


def _by_commit(issues: Iterable[Issue]) -> dict[str, list[Issue]]:
    """Group our issues by their culprit, the oldest first.

    No label marks them, since people remove labels and GitHub can drop them silently.
    """
    found = defaultdict(list)
    for issue in sorted({issue.number: issue for issue in issues}.values(), key=lambda issue: issue.number):
        if issue.is_from_inside and (commit := commit_in(issue.body)):
            found[commit].append(issue)
    return dict(found)


@dataclass(frozen=True)
class _Tracker:
    """One night's pass over the issues."""

    context: Context
    client: IssueClient
    night: list[JobEvidence]
    culprits: dict[str, BlamedCommit]

    def update(self) -> Iterator[FiledIssue]:
        issues = _by_commit(self.client.issues(state="open"))
        lacking = [commit for commit in self.culprits if commit not in issues]
        if lacking:
            issues = self._closed(lacking) | issues
        for commit, own in issues.items():
            yield from self._update(commit, own)
        opened = []
        for commit in (commit for commit in lacking if commit not in issues):
            state = after_night(first_state(self.culprits[commit]), self.night, self.culprits[commit])
            issue = self.client.write(None, title=title_of(state), body=body_of(state))
            opened.append(issue)
            yield FiledIssue(commit, issue.number, issue.html_url, "opened")
        if opened:  # Another platform's report may have opened the same at the same moment.
            for commit, own in _by_commit([*opened, *self.client.issues(state="open")]).items():
                if len(own) > 1:
                    yield from self._update(commit, own)

    def _closed(self, commits: list[str]) -> dict[str, list[Issue]]:
        """Find the closed issue of each of these culprits that has one."""
        first = min(test.answer.since for commit in commits for test in self.culprits[commit].tests)
        since = datetime.strptime(first[:8], "%Y%m%d").replace(tzinfo=UTC) - _LOOK_BACK
        closed = _by_commit(self.client.issues(state="closed", since=f"{since:%Y-%m-%dT%H:%M:%SZ}"))
        return {commit: own[:1] for commit, own in closed.items() if commit in commits}

    def _update(self, commit: str, issues: list[Issue]) -> Iterator[FiledIssue]:
        """Update the first of a culprit's issues, and close the others as its duplicates."""
        issue, *duplicates = issues
        culprit, listed = self.culprits.get(commit), read_body(issue.body)
        if listed and not (culprit or duplicates) and after_night(listed, self.night, None) == listed:
            return
        issue = self.client.read(issue.number)  # As late as can be, since each platform's report writes the same body.
        before = read_body(issue.body)
        if before is None:
            self.context.progress.warn(
                f"The first line of {issue.html_url} is damaged or from a newer torchrepro, so it is left as it is."
            )
            return
        state = reduce(joined, filter(None, (read_body(other.body) for other in duplicates)), before)
        state = after_night(state, self.night, culprit)
        yield self._write(issue, before, state)
        for other in duplicates:
            body = f"Duplicate of #{issue.number}"
            self.client.write(other.number, body=body, state="closed", state_reason="not_planned")
            yield FiledIssue(commit, other.number, other.html_url, "duplicate")

    def _write(self, issue: Issue, before: TrackedCulprit, state: TrackedCulprit) -> FiledIssue:
        """Write the new state. Only a change in the tests opens or closes the issue, so a person's choice stands."""
        action: Action = "unchanged" if state == before else "updated"
        fields = {}
        if issue.state == "open" and before.is_failing and not state.is_failing:
            is_fixed = not any(job.cleared or job.is_dropped for job in state.jobs.values())
            action, fields = "closed", {"state": "closed", "state_reason": "completed" if is_fixed else "not_planned"}
        elif issue.state == "closed" and state.is_failing and not before.is_failing:
            action, fields = "reopened", {"state": "open", "state_reason": "reopened"}
        if state != before:
            self.client.write(issue.number, body=body_of(state), **fields)
        return FiledIssue(state.commit, issue.number, issue.html_url, action)
