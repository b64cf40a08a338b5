"""Move an end that has no published wheel to the nearest night that has one.

The older end moves back and the newer one forward, so the range only grows. A commit of a release branch counts as
just past the last night that the branch has all of.
"""

from torchrepro.bisect.commits.places import End, Place
from torchrepro.bisect.commits.wheels import published_nights, wheels_of
from torchrepro.images.labels import moving_tags
from torchrepro.images.stored import StoredCommitImage
from torchrepro.images.wheel_index import newest_active_index
from torchrepro.util.errors import UsageError
from torchrepro.workspace.agreement import choose_accelerator
from torchrepro.workspace.context import Context


def position_among_nights(context: Context, place: Place) -> tuple[str, int]:
    """Find the date of the last nightly at or before a place, and how many commits the place is past it."""
    if place.night:
        return place.night, 0
    dates = {night.source: night.date for night in reversed(context.mirror.nightlies())}
    for distance, sha in enumerate(context.mirror.ancestors(place.sha)):
        if sha in dates:
            return dates[sha], distance
    return "", 0


def _has_image(context: Context, place: Place) -> bool:
    if StoredCommitImage(context, place.sha, night=place.night).on_this_host():
        return True
    registry = None if place.night else context.registry  # A tag does not tell two nights of one commit apart.
    return bool(registry and registry.tags.intersection(moving_tags(context.config, place.sha)))


def _has_wheel(context: Context, place: Place) -> bool:
    # The first end that is asked about settles the index. It is the older, since a new index lacks the earlier nights.
    choose_accelerator(context, lambda: newest_active_index(context, position_among_nights(context, place)[0]))
    return bool(wheels_of(context, place))


def nearest_wheel(context: Context, end: End, flag: str, is_older: bool) -> End:
    """Return the end if it has an image or a wheel, and else the nearest night that has a wheel, with a warning.

    An end that is newer than every wheel is refused, unless nobody named it: then it stands for the newest wheel.
    """
    # An image needs no index, and a dry run should need no engine.
    checks = (_has_wheel, _has_image) if context.options.dry_run else (_has_image, _has_wheel)
    if end.ref or any(check(context, end) for check in checks):
        return end
    day, _ = position_among_nights(context, end)
    published = published_nights(context)
    earlier = [night for night in published if night.date <= day]
    later = [night for night in published if night.date > day]
    name = f"{flag}, the night of {end.night}," if end.night else f"{flag}, commit {end.sha[:12]},"
    if not earlier:
        raise UsageError(
            f"{name} is older than the index's oldest wheel, of {later[-1].date}. Nightly wheels expire.",
            "Name that night or a later one. For an older end, build its image with --wheel, "
            "or use a platform that compiles.",
        )
    if is_older:
        night, which = earlier[0], "the nearest earlier night that has one"
    elif later:
        night, which = later[-1], "the nearest later night that has one"
    elif end.name:
        raise UsageError(
            f"{name} is newer than the index's newest wheel, of {earlier[0].date}.",
            "Name that night or an earlier one, wait for the next, or use a platform that compiles.",
        )
    else:
        night, which = earlier[0], "the newest night that has one, though it is earlier"
    context.progress.warn(f"{name} has no published wheel. Using {night.date} instead, {which}.")
    if context.mirror.git.attempt("merge-base", "--is-ancestor", end.sha, "refs/heads/main").code:
        context.progress.warn(f"{name} is not on main, so what its own branch added is not searched.")
    return End(context.mirror.resolve(night.source), night.date)
