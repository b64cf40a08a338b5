"""Start a search between versions, with a record of its own."""

from collections.abc import Sequence
from functools import partial
from math import ceil, log2

from msgspec.structs import replace

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.bisect.driver import BisectResult, budget_of, conclusion_of
from torchrepro.bisect.versions.failure import FailureStages, VersionOracle
from torchrepro.bisect.versions.finding import finding_of
from torchrepro.bisect.versions.metric import MetricStages
from torchrepro.bisect.versions.request import VersionRequest
from torchrepro.bisect.versions.search import VersionSearch
from torchrepro.bisect.versions.shelf import Shelf, Stop
from torchrepro.engine.base import Image
from torchrepro.images.published.install import unusable
from torchrepro.images.under_test import torch_under_test
from torchrepro.model.plan import Plan, Step
from torchrepro.probe.checks import plain_step
from torchrepro.probe.trials import Target
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.testing.start import start_record
from torchrepro.upkeep.holds import release
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Cancelled, InfraError

_OUT_OF_TIME = "The time ran out. The same command goes on, with the versions that are installed."


def most_installs(releases: int) -> int:
    """Count the installs of a search over this many releases, its ends included, if the check is steady."""
    return min(releases, ceil(log2(max(releases - 1, 1))) + 2)


def _usable(shelf: Shelf, line: Sequence[Stop]) -> Stop:
    """Install the first version of a line that works, since an end may be as unlucky as any other."""
    if found := next((stop for stop in line if not shelf.is_skipped(stop) and shelf.image(stop)), None):
        return found
    raise unusable(line[0].label, shelf.skipped[line[0]], shelf.extras)


def installed_ends(request: VersionRequest) -> tuple[Stop | None, Stop]:
    """Install the two ends."""
    shelf, good, bad = request.shelf, request.good, request.bad
    if good is None:
        return None, _usable(shelf, [bad])
    if inner := request.releases_between(good, bad):
        count = len(inner) + 2
        shelf.context.progress.say(f"Searching {count} versions. That takes installing about {most_installs(count)}.")
    bad = _usable(shelf, [bad, *inner[::-1]])
    return _usable(shelf, [good, *request.releases_between(good, bad)]), bad


def _why_no_gpu(bisection: Bisection, step: Step, bad: Image, image: Image) -> str:
    """Count the GPUs in a version's image, as each has its own CUDA. If the bad end fails too, blame the host."""

    def count(where: Image) -> None:
        bisection.runner.run_step(gpu_count_step(replace(step, image=where.id), bisection.context.config.platform.gpu))

    try:
        count(image)
    except InfraError as error:
        count(bad)
        return f"It cannot use this host's GPUs. {error.cause}"
    return ""


def search_between(
    bisection: Bisection, request: VersionRequest, target: Target, good: Stop | None, bad: Stop
) -> VersionSearch:
    stages: FailureStages | MetricStages
    if metric := request.options.metric:
        stages = MetricStages(bisection, request.shelf, target, metric)
    else:
        stages = FailureStages(VersionOracle(bisection, request.shelf, target, bad))
    return VersionSearch(bisection, request, target, stages, good, bad)


def bisect_versions(request: VersionRequest) -> BisectResult:
    shelf, context, check = request.shelf, request.shelf.context, request.check
    assert check
    budget, (good, bad) = budget_of(context, request.options), installed_ends(request)
    is_for_gpu = "CPU" not in (shelf.catalog.kind, *(shelf.torch(end).build for end in shelf.installed))
    target = check.target(plain_step(context, is_for_gpu, category=request.category))
    plan, image = Plan((target.step,), check.files.inputs if check.files else {}), shelf.at_hand(bad)
    assert image
    recorder = start_record(context, "bisect", plan, torch_under_test(context, image), purpose="bisect", filtered=True)
    hold, outcome = f"bisect-{digest_of(target.id, image.id)}", BisectResult(recorder.run, budget)
    bisection = Bisection(recorder, StoredImages(context, hold), budget)
    if target.step.needs.max_gpus:
        shelf.gate = partial(_why_no_gpu, bisection, target.step, image)
    search = search_between(bisection, request, target, good, bad)
    with recorder.recording():
        if recorder.lacks_gpus(plan.min_gpus):
            return outcome
        recorder.pin(plan.inputs)
        try:
            search.run()
        except OutOfTime:
            search.notes.append(_OUT_OF_TIME)
        except Cancelled:
            outcome.findings = [finding_of(search)] if search.pair else []  # What is proved stays so.
            raise
        finally:
            release(context.home, hold)
        outcome.findings = [finding_of(search)]
        recorder.record.conclusion, recorder.record.reason = conclusion_of(outcome.findings)
    return outcome
