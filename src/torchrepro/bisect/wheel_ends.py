"""On a wheel platform only nights have binaries, so an end with no wheel gives way to the nearest night."""

from torchrepro.bisect.commits.stored_images import End
from torchrepro.bisect.commits.wheels import published_nights
from torchrepro.images.labels import moving_tags
from torchrepro.images.stored import StoredCommitImage
from torchrepro.images.wheel_index import newest_fed
from torchrepro.util.errors import UsageError
from torchrepro.workspace.agreement import choose_accelerator
from torchrepro.workspace.context import Context


def place_among_nights(context: Context, end: End) -> tuple[str, int]:
    """The date of the last night that it has all of, and how many commits it is past that night."""
    if end.night:
        return end.night, 0
    dates = {night.source: night.date for night in reversed(context.mirror.nightlies())}
    places = ((dates[sha], at) for at, sha in enumerate(context.mirror.ancestors(end.sha)) if sha in dates)
    return next(places, ("", 0))


def _has_image(context: Context, end: End) -> bool:
    if StoredCommitImage(context, end.sha, night=end.night).on_this_host():
        return True
    registry = None if end.night else context.registry
    return bool(registry and registry.tags.intersection(moving_tags(context.config, end.sha)))


def _has_wheel(context: Context, end: End) -> bool:
    # The first end that is asked about settles the index. It is the older, since a new index lacks the earlier nights.
    choose_accelerator(context, lambda: newest_fed(context, place_among_nights(context, end)[0]))
    return any(night.source == end.sha and end.night in (None, night.date) for night in published_nights(context))


def at_a_night(context: Context, end: End, flag: str, is_older: bool) -> End:
    """The range only grows. Only an end that nobody named stands for the newest wheel, whichever that is."""
    # An image needs no index, and a dry run should need no engine.
    checks = (_has_wheel, _has_image) if context.options.dry_run else (_has_image, _has_wheel)
    if end.ref or any(check(context, end) for check in checks):
        return end
    day, _ = place_among_nights(context, end)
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
    context.progress.warn(f"{name} has no published wheel. Its place goes to {night.date}, {which}.")
    if context.mirror.git.attempt("merge-base", "--is-ancestor", end.sha, "refs/heads/main").code:
        context.progress.warn(f"{name} is not on main, so what its own branch added is not searched.")
    return End(context.mirror.resolve(night.source), night=night.date)
