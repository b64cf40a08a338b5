"""Find the good and the bad end that the options name."""

from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.supply import supply_of
from torchrepro.options.runs import BisectOptions
from torchrepro.util.errors import UsageError
from torchrepro.workspace.commit import named_commit
from torchrepro.workspace.context import Context


def _named(context: Context, flag: str, name: str | None, ref: str | None) -> End | None:
    if name is None:
        if ref:
            raise UsageError(f"{flag}-image needs {flag}.", "Say which commit the image is of.")
        return None
    found = named_commit(context, name)
    # Other dry runs take a full id on trust, but that of bisect reads the history.
    place = supply_of(context).place(context.mirror.resolve(found.sha), found.night.date if found.night else None)
    return End(place.sha, place.night, ref=ref, name=name)


def good_end(context: Context, options: BisectOptions) -> End | None:
    """Find the end that --good names, for a bisection whose bad end is a run."""
    good = _named(context, "--good", options.good, options.good_image)
    return good and supply_of(context).usable_end(good, "--good", is_older=not options.find_fix)


def latest_good_end(context: Context, bad: End) -> End:
    """Take the latest nightly as the good end, for --find-fix with no --good."""
    supply = supply_of(context)
    good = supply.usable_end(supply.latest(), "--good", is_older=False)
    if good.sha == bad.sha and not bad.is_earlier_night_than(good):
        raise UsageError("No nightly is newer than the bad end.", "Name a commit on which it passes, with --good.")
    return good


def named_ends(context: Context, options: BisectOptions) -> tuple[End | None, End]:
    """Find the good and the bad end of a bisection with no run. With no --bad, that is the latest nightly."""
    if options.find_fix and not options.bad:
        raise UsageError(
            "--find-fix needs the older commit, on which it fails.", "Name that with --bad, or name a run."
        )
    supply = supply_of(context)
    good = _named(context, "--good", options.good, options.good_image)
    bad = _named(context, "--bad", options.bad, options.bad_image) or supply.latest()
    if _are_one(good, bad):
        raise UsageError(f"--good and --bad are the same commit, {bad.sha[:12]}.", "Name two different commits.")
    is_bad_older = supply.is_older(bad, good) if good else options.find_fix
    good = good and supply.usable_end(good, "--good", is_older=not is_bad_older)
    bad = supply.usable_end(bad, "--bad", is_older=is_bad_older)
    if _are_one(good, bad):
        raise UsageError("Both ends come to the same wheel.", "Name an earlier night, or wait for the next one.")
    return good, bad


def _are_one(good: End | None, bad: End) -> bool:
    return good is not None and good.ref == bad.ref and good.is_same_as(bad)
