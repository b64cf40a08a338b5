"""The nights whose wheels a platform's index has, as images that a bisection can install.

A wheel that cannot be installed or imported is passed over, with a note. A fault of the network or the index is raised,
so that it never reads as a night with no wheel.
"""

import re
from dataclasses import dataclass
from datetime import date

from torchrepro.bisect.commits.places import Place
from torchrepro.engine.base import Image
from torchrepro.images.build import build
from torchrepro.images.labels import local_ref
from torchrepro.images.source import ImageSource
from torchrepro.images.stored import StoredCommitImage
from torchrepro.images.wheel import WheelImage
from torchrepro.images.wheel_index import index_lacks, published_versions
from torchrepro.model.run import Run
from torchrepro.options.testing import BuildOptions
from torchrepro.results.build_errors import network_fault
from torchrepro.results.logscan import Log
from torchrepro.runner.outcomes import DISK_FULL
from torchrepro.upstream.mirror import Nightly
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.text import first_line
from torchrepro.workspace.commit import for_night
from torchrepro.workspace.context import Context

_BROKEN_DOWNLOAD = re.compile(
    r"HTTP error (?!404)\d+|IncompleteRead|ProtocolError|RemoteDisconnected|incomplete-download|DO NOT MATCH THE HASHES"
)
# pip says this both of a project that the index lacks, and of a page that it could not get.
_NO_VERSIONS = re.compile(r"satisfies the requirement ([\w.-]+).* \(from versions: none\)")
_FOLDER = re.compile(r"\S*[/\\]")  # Taken out of pip's message, which ends up in a bug report.


def published_nights(context: Context) -> list[Nightly]:
    """List the nights that have a wheel on the index, newest first."""

    def find() -> list[Nightly]:
        dates = {day.isoformat() for day in published_versions(context)}
        by_date = {night.date: night for night in reversed(context.mirror.nightlies()) if night.date in dates}
        if not by_date:  # It may be a proxy's error page, which is no reason to skip every night.
            raise InfraError("The index has no wheel of any of the upstream's nights.", "Check wheel.index.")
        return sorted(by_date.values(), key=lambda night: night.date, reverse=True)

    return context.workspace.once(("published nights", context.config.name, context.upstream), find)


def wheels_of(context: Context, place: Place) -> list[Nightly]:
    """List the nights that published a wheel of a place, newest first."""
    return [night for night in published_nights(context) if place.is_same_as(Place(night.source, night.date))]


def _unusable_wheels(context: Context) -> dict[str, str]:
    """Return what is wrong with each bad wheel, by date. It is never stored, so the next command tries them again."""
    return context.workspace.once(("unusable wheels", context.config.name), dict)


def passed_over(context: Context, first: Place, last: Place) -> list[str]:
    """Say for each night between two places why its wheel was not tried."""
    if not (first.night and last.night):
        return []
    tried = {first.sha: first.night, last.sha: last.night}
    notes = []
    for day, source in sorted({(night.date, night.source) for night in context.mirror.nightlies()}):
        if not first.night < day < last.night:
            continue
        if fault := _unusable_wheels(context).get(day):
            notes.append(f"The wheel of {day} {fault}")
        elif source in tried:
            notes.append(
                f"The night of {day} has the commit of {tried[source]}. To try its wheel, give it as --good or --bad."
            )
        elif all(night.date != day for night in published_nights(context)):
            notes.append(f"The index has no wheel of {day}.")
    return notes


@dataclass(frozen=True)
class PublishedImage(ImageSource):
    """A wheel that was cut from the commit, installed by a plain `build` with a record of its own."""

    context: Context
    place: Place
    prefers_oldest: bool = False  # Of several nights of the commit.

    cost = WheelImage.cost

    @property
    def key(self) -> str:
        return f"{local_ref(self.context.config, self.place.sha)} {self.place.night or ''}"

    def obtain(self) -> Image | None:
        nights = wheels_of(self.context, self.place)
        for night in reversed(nights) if self.prefers_oldest else nights:
            if image := self._install(night):
                return image
        return None

    def _install(self, night: Nightly) -> Image | None:
        context, unusable = self.context, _unusable_wheels(self.context)
        if night.date in unusable:
            return None
        context.progress.say(f"Installing the wheel of {night.date}.")
        run = build(for_night(context, night), BuildOptions())
        raise_if_cancelled()
        if run.record.conclusion == Conclusion.SUCCESS:
            return StoredCommitImage(context, night.source, night=night.date).on_this_host()
        fits = date.fromisoformat(night.date) in published_versions(context)  # The build has learned which Python.
        fault = _fault_of_the_wheel(context, run) if fits else "is not for the toolchain's Python."
        if fault is None:
            raise InfraError(
                f"Installing the wheel of {night.date} failed. {run.record.reason}",
                "The wheel itself may be fine. Check the network and wheel.index.",
            )
        unusable[night.date] = fault
        context.progress.warn(f"Skipping the wheel of {night.date}, which {fault}")
        return None


def _fault_of_the_wheel(context: Context, run: Run) -> str | None:
    """Say what a failed build shows to be wrong with its wheel. None if the host, network or index is to blame."""
    stopped_at = [(index, step) for index, step in enumerate(run.record.steps) if step.outcome in ("failed", "error")]
    if not stopped_at:
        return None
    index, step = stopped_at[0]
    lines = _FOLDER.sub("", step.message).splitlines() or ["It ended with no message."]
    if run.record.conclusion == Conclusion.FAILURE:
        return f"does not import, or is not that night's: {first_line(lines[-1])}"
    if (step.kind, step.outcome, step.exit_code) != ("install", "error", 1) or step.message == DISK_FULL:
        return None
    with run.log(index).open("rb") as file:
        tail = Log(file).tail(2**14)
        if network_fault(step.message, Log(file)) or _BROKEN_DOWNLOAD.search(tail):
            return None
    unlisted = _NO_VERSIONS.search(tail)
    if unlisted and (unlisted[1] == "torch" or not index_lacks(context, unlisted[1])):
        return None
    return f"cannot be installed: {first_line(lines[0])}"
