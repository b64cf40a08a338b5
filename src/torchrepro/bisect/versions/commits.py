"""Go on from two proved versions: over the Python commits between them, or else by a link and a command."""

from dataclasses import dataclass, replace
from functools import cached_property

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.bisect.metric.search import MetricSearch
from torchrepro.bisect.questions import Question
from torchrepro.bisect.versions.failure import Pair
from torchrepro.bisect.versions.request import VersionRequest
from torchrepro.bisect.versions.shelf import Shelf, Stop
from torchrepro.model.record import CHECK
from torchrepro.options.runs import BisectOptions
from torchrepro.probe.trials import Target
from torchrepro.util.text import without_credentials
from torchrepro.util.units import plural
from torchrepro.util.web import is_url
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.reproduce import line_of

_MOST_LISTED = 60  # A longer range says no more than the two versions do.
_COMPILING = {"CUDA": "cuda", "ROCm": "rocm"}
_CARRIED = (
    "project",
    "upstream",
    "registry",
    "config_dir",
    "pip",
    "gpus",
    "env",
    "timeout",
    "memory",
    "on",
    "send_secret",
)


@dataclass
class CommitStage:
    """The commits between a good and a bad version."""

    bisection: Bisection
    target: Target
    request: VersionRequest
    pair: Pair
    _commits: tuple[str, ...] = ()  # Once the history has been fetched.

    @property
    def shelf(self) -> Shelf:
        return self.request.shelf

    @property
    def options(self) -> BisectOptions:
        return self.request.options

    @cached_property
    def _names(self) -> list[str]:
        """Name the two for git, without its help."""
        names = []
        for stop in self.pair:
            tag = f"v{stop.release}" if stop.release else self.shelf.torch(stop).version
            names.append(tag if stop.release and stop.wheel else self.shelf.commit(stop) or tag)
        return names

    @property
    def link(self) -> str:
        """The page that lists what changed."""
        context = self.bisection.context
        address = next((one for one in (context.upstream, context.config.platform.upstream) if is_url(one or "")), None)
        names = self._commits or self._names
        older, newer = names if self.pair[0].version <= self.pair[1].version else names[::-1]
        return f"{without_credentials(address).removesuffix('.git')}/compare/{older}...{newer}" if address else ""

    @property
    def by_compiling(self) -> str:
        """The command that goes on where this search has to stop."""
        context, (good, bad) = self.bisection.context, self._commits or self._names
        kind = _COMPILING.get(self.shelf.catalog.kind, "cpu") if self.target.step.needs.max_gpus else "cpu"
        platform = kind if context.config.platform.wheel else context.config.name
        options = replace(self.options, good=good, bad=bad, max_compiles=None, max_time=None)
        category = ["--category", "sgpu"] if self.target.step.needs.max_gpus else []
        where = self.request.asked.options.words(*_CARRIED)
        return line_of("bisect", "--platform", platform, *category, *options.words(), *where)

    def _end(self, stop: Stop) -> End:
        context, own = self.bisection.context, self.shelf.commit(stop)
        sha = context.mirror.resolve(own) if own else resolve(context, self.shelf.torch(stop).version)
        return End(sha, image=self.shelf.at_hand(stop))

    def search(self) -> Finding | str:
        """Search the Python commits on the two versions' binaries. Returns a finding, or why there is none."""
        if any(self.shelf.torch(stop).kind == "environment" for stop in self.pair):
            return "No commits were tried, since that would have to change your environment. Name its version instead."
        context = self.bisection.context
        if is_url(context.upstream or "") and not context.mirror.path.exists():
            context.progress.say("The commits need PyTorch's history, a large download. Ctrl-C keeps this answer.")
        good, bad = map(self._end, self.pair)
        self._commits = good.sha, bad.sha
        question = Question(self.target, CHECK, bad, good)
        search = (MetricSearch if self.options.metric else FailureSearch)(self.bisection, question, self.options)
        search.start()
        search.finish()
        finding = search.finding()
        info = VERDICTS[finding.verdict]
        if not (info.is_proved or info.is_partial):
            return f"The search of the commits between them ended as {finding.verdict}."
        if len(finding.commits) > _MOST_LISTED:
            return f"{plural(len(finding.commits), 'commit')} are left, which only a compile can tell apart."
        return finding
