"""The nights whose wheels a platform's index has, as images that a bisection can install."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date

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
_FOLDER = re.compile(r"\S*[/\\]")  # The words end up in a bug report.


def published_nights(context: Context) -> list[Nightly]:
    """Newest first."""

    def find() -> list[Nightly]:
        dates = {day.isoformat() for day in published_versions(context)}
        by_date = {night.date: night for night in reversed(context.mirror.nightlies()) if night.date in dates}
        if not by_date:  # Nor is a proxy's page of apology a reason to skip every night.
            raise InfraError("The index has no wheel of any of the upstream's nights.", "Check wheel.index.")
        return sorted(by_date.values(), key=lambda night: night.date, reverse=True)

    return context.workspace.once(("published nights", context.config.name, context.upstream), find)


def unusable_wheels(context: Context) -> dict[str, str]:
    """What is wrong with each, by date. It is never stored, so the next command tries them again."""
    return context.workspace.once(("unusable wheels", context.config.name), dict)


def passed_over(context: Context, first: str, last: str, tried: Mapping[str, str]) -> list[str]:
    """Why each night between two dates was not tried. `tried` has the date that stood for a commit."""
    notes = []
    for day, source in sorted({(night.date, night.source) for night in context.mirror.nightlies()}):
        if not first < day < last:
            continue
        if fault := unusable_wheels(context).get(day):
            notes.append(f"The wheel of {day} {fault}")
        elif source in tried:
            notes.append(f"The night of {day} has the commit of {tried[source]}. To try its wheel, make it an end.")
        elif all(night.date != day for night in published_nights(context)):
            notes.append(f"The index has no wheel of {day}.")
    return notes


@dataclass(frozen=True)
class PublishedImage(ImageSource):
    """A wheel that was cut from the commit, installed by a plain `build` with a record of its own."""

    context: Context
    sha: str
    night: str | None = None  # The date, if only that one will do. Two nights can share a commit.
    prefers_oldest: bool = False

    cost = WheelImage.cost

    @property
    def key(self) -> str:
        return f"{local_ref(self.context.config, self.sha)} {self.night or ''}"

    def obtain(self) -> Image | None:
        nights = [
            night
            for night in published_nights(self.context)
            if night.source == self.sha and self.night in (None, night.date)
        ]
        return next(filter(None, map(self._install, nights[::-1] if self.prefers_oldest else nights)), None)

    def _install(self, night: Nightly) -> Image | None:
        context, unusable = self.context, unusable_wheels(self.context)
        if night.date in unusable:
            return None
        context.progress.say(f"Installing the wheel of {night.date}.")
        run = build(for_night(context, night), BuildOptions())
        raise_if_cancelled()
        if run.record.conclusion == Conclusion.SUCCESS:
            return StoredCommitImage(context, self.sha, night=night.date).on_this_host()
        fits = date.fromisoformat(night.date) in published_versions(context)  # The build has learned which Python.
        if (fault := _fault_of_the_wheel(context, run) if fits else "is not for the toolchain's Python.") is None:
            raise InfraError(
                f"Installing the wheel of {night.date} failed. {run.record.reason}",
                "The wheel may be sound. Check the network and wheel.index.",
            )
        unusable[night.date] = fault
        context.progress.warn(f"The wheel of {night.date} is of no use, as it {fault}")
        return None


def _fault_of_the_wheel(context: Context, run: Run) -> str | None:
    """None if it is the host's, the network's or the index's."""
    if not run.record.steps:
        return None
    step = run.record.steps[-1]
    lines = _FOLDER.sub("", step.message).splitlines() or ["It ended with no message."]
    if run.record.conclusion == Conclusion.FAILURE:
        return f"does not import, or is not that night's: {first_line(lines[-1])}"
    if (step.kind, step.outcome, step.exit_code) != ("install", "error", 1) or step.message == DISK_FULL:
        return None
    with run.log(len(run.record.steps) - 1).open("rb") as file:
        tail = Log(file).tail(2**14)
        if network_fault(step.message, Log(file)) or _BROKEN_DOWNLOAD.search(tail):
            return None
    if (unlisted := _NO_VERSIONS.search(tail)) and (unlisted[1] == "torch" or not index_lacks(context, unlisted[1])):
        return None
    return f"cannot be installed: {first_line(lines[0])}"
