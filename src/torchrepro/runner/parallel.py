"""Run a plan's steps, one after another or side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby
from queue import SimpleQueue
from typing import TypeVar

from msgspec import structs

from torchrepro.engine.base import Placement
from torchrepro.engine.gpus import Allocation, Inventory
from torchrepro.model.plan import Needs
from torchrepro.runner.recorder import Recorder
from torchrepro.util.errors import UsageError
from torchrepro.util.signals import raise_if_cancelled, shielded
from torchrepro.workspace.gpus import host_gpus

T = TypeVar("T")


def on_threads(calls: Sequence[Callable[[], T]], workers: int) -> list[Future[T]]:
    """Start the calls in order, `workers` at a time, and wait until each has returned or raised."""
    # Each worker notices a signal by itself, and must be left to remove its container.
    with shielded(), ThreadPoolExecutor(workers) as pool:
        return [pool.submit(call) for call in calls]


def slots(needs: Needs, gpus: Inventory, jobs: int) -> list[Allocation]:
    """Divide the GPUs among up to `jobs` commands that run at once. No two share a GPU."""
    if not (needs.max_gpus and gpus.usable):
        return [Allocation()] * jobs
    each = len(gpus.usable) if needs.max_gpus == "all" else needs.max_gpus
    count = max(1, min(jobs, len(gpus.usable) // each))
    return [Allocation(gpus.usable[slot * each : (slot + 1) * each]) for slot in range(count)]


def arrange(recorder: Recorder, jobs: int) -> list[Allocation]:
    """Choose the GPU slots for the record's steps, and note them in it. With one slot, the steps run in turn."""
    context, needs = recorder.context, [step.needs for step in recorder.record.steps]
    if jobs == 1 or not needs or context.engine.runs_in_place:
        return [Allocation()]
    if len({need.max_gpus for need in needs}) > 1:
        raise UsageError("These commands need different GPUs, so they cannot run side by side.", "Leave out --jobs.")
    places = slots(needs[0], host_gpus(context) if needs[0].max_gpus else Inventory(), jobs)
    if len(places) < jobs:
        context.progress.say(f"Running {len(places)} at a time, not {jobs}: each command has GPUs of its own.")
    if len(places) > 1:
        _note_slots(recorder, places)
    return places


def _note_slots(recorder: Recorder, places: Sequence[Allocation]) -> None:
    models = tuple(gpu.model for place in places for gpu in place.gpus)
    recorder.record.side_by_side = len(places)
    recorder.record.host = structs.replace(recorder.record.host, gpus=models)


def _claimed(recorder: Recorder, places: Sequence[Allocation]) -> Sequence[Allocation]:
    """Claim the slots that are free. A replay waits for all, since it has already said how it differs."""
    claimed = recorder.claim(places, len(places) if recorder.record.replay_of else 1)
    free = [place for place in places if place in claimed]
    if len(free) < len(places):
        recorder.context.progress.say(f"Running {len(free)} at a time, not {len(places)}: other runs have the rest.")
        _note_slots(recorder, free)
    return free


def run_steps(recorder: Recorder, placed: Sequence[tuple[int, Placement]], places: Sequence[Allocation]) -> None:
    """Run the placed steps in the slots that `arrange` chose. A step that is not a test gets all their GPUs."""
    context, steps = recorder.context, recorder.record.steps
    if len(places) == 1:
        for index, placement in placed:
            if not recorder.stopped:
                recorder.execute(index, placement)
        return
    places = _claimed(recorder, places)
    everything = Allocation(tuple(gpu for place in places for gpu in place.gpus))
    context.progress.side_by_side = True
    for kind, batch in groupby(placed, key=lambda item: steps[item[0]].kind):
        _side_by_side(recorder, list(batch), places if kind == "tests" else [everything])


def _side_by_side(recorder: Recorder, batch: Sequence[tuple[int, Placement]], places: Sequence[Allocation]) -> None:
    free: SimpleQueue[Allocation] = SimpleQueue()
    for place in places:
        free.put(place)

    def work(index: int, placement: Placement) -> None:
        gpus = free.get()
        try:
            raise_if_cancelled()
            if not recorder.stopped:
                recorder.execute(index, replace(placement, gpus=gpus))
        except BaseException:
            recorder.stopped = True
            raise
        finally:
            free.put(gpus)

    for future in on_threads([partial(work, index, placement) for index, placement in batch], len(places)):
        future.result()
