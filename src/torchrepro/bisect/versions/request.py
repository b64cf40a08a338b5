"""Tell whether a bisection is between versions that exist already, and look those up."""

from dataclasses import dataclass, replace
from functools import partial

from torchrepro.bisect.versions.shelf import Shelf, Stop
from torchrepro.images.published.catalog import Catalog, builds_named
from torchrepro.images.published.install import Extras
from torchrepro.images.published.names import NEWEST_NIGHT, NEWEST_RELEASE, TorchName, read_name
from torchrepro.images.published.setting import in_setting
from torchrepro.options.runs import BisectOptions
from torchrepro.probe.checks import UserCheck, check_of
from torchrepro.util.errors import InfraError, TorchreproError, UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of

Names = tuple[TorchName | None, TorchName | None]  # Of --good and --bad.


def versions_named(context: Context, options: BisectOptions, has_run_or_tests: bool) -> Names | None:
    """Read the ends of a search between versions. Returns None for a request that needs a platform's commits."""
    given = (options.good, options.bad)
    good, bad = (read_name(text, context.workspace.cwd) if text else None for text in given)
    own = next((name for name in (good, bad) if name and not name.is_published), None)
    are_versions = all(name or not text for name, text in zip((good, bad), given, strict=True))
    is_own_check = bool(options.script or options.command or context.options.project) and not has_run_or_tests
    if are_versions and is_own_check and not (options.good_image or options.bad_image):
        return (good, bad) if own or not context.options.platform else None
    if own:
        fix = "Give --script or --command, and a version as the other end. A commit's image goes by --good-image."
        raise UsageError(f"The {own.kind} {own.text} can be an end only for a check of your own.", fix)
    return None


@dataclass(frozen=True)
class VersionRequest:
    """A check, and the versions between which to search."""

    asked: Context
    options: BisectOptions
    category: str | None
    check: UserCheck | None  # With none, the project's tests are the check.
    shelf: Shelf

    @property
    def bad(self) -> Stop:
        return self.shelf.ends[-1]

    @property
    def good(self) -> Stop | None:
        return self.shelf.ends[0] if self.shelf.ends[1:] else None

    def releases_between(self, good: Stop, bad: Stop) -> list[Stop]:
        """List the releases to search. Between two nights there are none, since a release is not on their branch."""
        if (good.night and bad.night) or good.version == bad.version:
            return []
        try:
            return self.shelf.between(self.shelf.catalog.releases, good, bad)
        except TorchreproError as error:
            if not (good.image and bad.image):
                raise
            warning = f"No release between the two is tried. {error.cause}"
            self.asked.workspace.once(warning, partial(self.asked.progress.warn, warning))
            return []

    def line(self, good: Stop, bad: Stop, find_fix: bool) -> str:
        assert self.good
        names = {self.good: self.options.good or self.good.label, self.bad: self.options.bad or self.bad.label}
        options = replace(self.options, good=names[good], bad=names[bad], find_fix=find_fix)
        return line_of("bisect", *self.asked.options.words(), *options.words())

    def the_other_way_round(self) -> str:
        assert self.good
        return self.line(self.bad, self.good, not self.options.find_fix)

    def check_order(self) -> None:
        good, bad = self.good, self.bad
        if good == bad or (good and good.image and good.image == bad.image):
            raise UsageError(f"--good and --bad are both {bad.label}.", "Name two different versions.")
        if good and good.version != bad.version and (good.version > bad.version) != self.options.find_fix:
            older, newer = sorted((good, bad), key=lambda stop: stop.version)
            rule = "With --find-fix the bad" if self.options.find_fix else "The good"
            raise UsageError(
                f"The ends look swapped. {rule} version must be the older one.",
                f"If it passed and now fails:\n  {self.line(older, newer, False)}\n"
                f"If it failed and now passes:\n  {self.line(newer, older, True)}",
            )


def _newest(context: Context, others: list[TorchName]) -> TorchName:
    """Take the latest nightly for an end that is not named, or the latest release if no nightly can be had."""
    try:
        has_nights = bool(Catalog(context, builds_named(others)).nights)
    except InfraError as error:
        context.progress.warn(f"{error.cause} The latest release stands in for the latest nightly.")
        has_nights = False
    return NEWEST_NIGHT if has_nights else NEWEST_RELEASE


def look_up(asked: Context, options: BisectOptions, category: str | None, names: Names) -> VersionRequest:
    """Choose the platform, the engine and the Python, and find the ends among the published versions."""
    good, bad = names
    if asked.options.patch:
        raise UsageError("--patch goes on commits, and these ends are published versions.", "Name a --platform.")
    if options.find_fix and bad is None:
        raise UsageError("--find-fix needs the older version, on which it fails.", "Name that with --bad.")
    if options.script and options.command:
        raise UsageError("--script and --command each say what to run.", "Give one.")
    check = check_of(asked, options)
    start = check.with_its_packages(asked) if check else asked
    extras = Extras(start.options.pip, requires_python=check.needed.python if check else "")
    named = list(filter(None, names))

    def shelf_in(context: Context) -> Shelf:
        context = replace(context.without_registry(), purpose="bisect", is_between_versions=True)
        ends = [good, bad or _newest(context, named)]
        if options.find_fix:
            ends[0] = good or _newest(context, named)
        return Shelf(context, list(filter(None, ends)), extras)

    request = VersionRequest(asked, options, category, check, in_setting(start, named, True, shelf_in))
    request.check_order()
    return request
