"""The two ends that the options name."""

from torchrepro.bisect.commits.stored_images import End
from torchrepro.bisect.wheel_ends import at_a_night, place_among_nights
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
    night = found.night.date if found.night and context.config.platform.wheel else None
    # A dry run takes a full id on trust, but bisect's reads the history.
    return End(context.mirror.resolve(found.sha), ref, night=night, name=name)


def _latest(context: Context) -> End:
    sha = context.mirror.latest_source()
    return End(sha, night=context.mirror.nightlies()[0].date if context.config.platform.wheel else None)


def good_end(context: Context, options: BisectOptions) -> End | None:
    """For a run, which is the bad end."""
    good = _named(context, "--good", options.good, options.good_image)
    if good and context.config.platform.wheel:
        return at_a_night(context, good, "--good", is_older=not options.find_fix)
    return good


def latest_good_end(context: Context, bad: End) -> End:
    """For --find-fix."""
    good = _latest(context)
    if context.config.platform.wheel:
        good = at_a_night(context, good, "--good", is_older=False)
    if good.sha == bad.sha and not is_an_earlier_wheel(bad, good):
        raise UsageError("No nightly is newer than the bad end.", "Name a commit on which it passes, with --good.")
    return good


def is_an_earlier_wheel(one: End, other: End) -> bool:
    """It gives two ends of one commit an order."""
    return bool(one.night and other.night and one.night < other.night)


def named_ends(context: Context, options: BisectOptions) -> tuple[End | None, End]:
    if options.find_fix and not options.bad:
        raise UsageError(
            "--find-fix needs the older commit, on which it fails.", "Name that with --bad, or name a run."
        )
    good = _named(context, "--good", options.good, options.good_image)
    bad = _named(context, "--bad", options.bad, options.bad_image) or _latest(context)
    if _are_one(good, bad):
        raise UsageError(f"--good and --bad are the same commit, {bad.sha[:12]}.", "Name two different commits.")
    if context.config.platform.wheel:
        is_reversed = place_among_nights(context, bad) < place_among_nights(context, good) if good else options.find_fix
        good = good and at_a_night(context, good, "--good", is_older=not is_reversed)
        bad = at_a_night(context, bad, "--bad", is_older=is_reversed)
        if _are_one(good, bad):
            raise UsageError("Both ends come to the same wheel.", "Name an earlier night, or wait for the next one.")
    return good, bad


def _are_one(good: End | None, bad: End) -> bool:
    """Two nights of one commit are two ends, where each has a wheel."""
    if good is None or (good.sha, good.ref) != (bad.sha, bad.ref):
        return False
    return good.night == bad.night or not (good.night and bad.night)
