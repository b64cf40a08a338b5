"""Put the answer about a build in words and commits, with its evidence."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.builds.search import BuildAnswer, BuildSearch
from torchrepro.model.record import BUILD
from torchrepro.results.build_failure import Part
from torchrepro.util.units import plural
from torchrepro.workspace.reproduce import line_of

_RAN = {
    "configure": "Each run went only as far as CMake's configuration.",
    "build": "Each run compiled the commit.",
    "wheel": "Each run built the commit's wheel.",
    "import": "Each run imported the commit's torch.",
}


def _evidence(search: BuildSearch, answer: BuildAnswer) -> Iterator[Observation]:
    prober = search.prober
    shown = list(prober.tried)
    if answer.positions:
        commits, first, last = search.commit_range, answer.positions[0], answer.positions[-1]
        shown = [commits.sha(at) for at in sorted({0, first - 1, last, commits.last})]
    for sha in filter(prober.tried.__contains__, shown):
        results = [one.result for one in prober.tried[sha]]
        failed, passed, other = (results.count(result) for result in ("failed", "passed", "other"))
        yield Observation(sha[:12], True, failed, passed, other, "had another error" if other else "")


def _notes(search: BuildSearch, answer: BuildAnswer, part: Part) -> Iterator[str]:
    prober = search.prober
    if prober.sought and not part.target:
        yield _RAN[part.stage]
    elif prober.sought and prober.builder.has_ninja:
        yield f"Each run built only `{part.target}`."
    others = defaultdict(list)
    for sha in (search.commit_range.sha(at) for at in answer.positions[:-1]):
        for error in {one.error for one in prober.tried.get(sha, ()) if one.result == "other"}:
            others[error].append(sha[:12])
    for error, commits in others.items():
        yield f"Another error may hide this one at {plural(len(commits), 'commit')}, such as {commits[0]}: {error}"


def finding_of(search: BuildSearch, answer: BuildAnswer) -> Finding:
    prober, context, host = search.prober, search.context, search.prober.builder.steps.recorder.record.host
    failure = prober.sought or search.recorded
    part = failure.part if failure else Part("build")
    details = [search.commit_range.change(at) for at in answer.positions]
    backwards = bool(details) and all(map(search.commit_range.is_taken_away, answer.positions))
    verdict = (VERDICTS[answer.verdict].opposite if backwards else None) or answer.verdict
    failing = search.commit_range.sha(answer.positions[-1]) if details else prober.bad
    where = context.options.words("upstream", "registry", "engine", "config_dir", "patch", "on", "send_secret")
    return Finding(
        test=BUILD,
        verdict=verdict,
        commits=[commit.sha for commit in details],
        details=details,
        good=search.good,
        bad=prober.bad,
        backwards=backwards,
        scope=BUILD,
        posterior=answer.confidence,
        message=failure.error if failure else "",
        evidence=list(_evidence(search, answer)),
        notes=[*filter(None, [answer.note]), *_notes(search, answer, part), *context.patch_notes],
        unfinished=answer.unfinished,
        reproduce=line_of("build", "--platform", context.config.name, "--sha", failing, *where),
        command=shlex.join(["ninja", "-C", "build", part.target]) if part.target and prober.builder.has_ninja else "",
        environment={"Platform": context.config.name, "Commit": prober.bad, "CPU": host.cpu},
    )
