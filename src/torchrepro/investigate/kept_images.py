"""Keep `gc` off the images on which a job's answers were proved, so that the next night's check need not make them."""

from collections.abc import Iterable

from torchrepro.answers.stored import NightAnswer
from torchrepro.bisect.commits.points import image
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.bisect.repositories.whose import WhoseSearch
from torchrepro.model.run import Run
from torchrepro.upkeep.holds import OF_ANSWERS, hold, release
from torchrepro.util.digest import digest_of
from torchrepro.workspace.context import Context


def images_of(search: FailureSearch) -> set[str]:
    """List the ids of the images that the search's answer rests on: its good end, and those around its commits."""
    others = (search.inside, search.of_project if isinstance(search, WhoseSearch) else None)
    return _own_images(search).union(*map(images_of, filter(None, others)))


def _own_images(search: FailureSearch) -> set[str]:
    prober, investigation = search.prober, search.investigation
    answer = search.answer or (investigation and investigation.suspect)
    if not (prober and investigation and answer and answer.evidence):
        return set()
    points = {image(0), image(investigation.low), image(investigation.high), *answer.evidence}
    if not search.bisection.stored_images.has_looked_for(prober.images.ends[0]):  # Looking may build it.
        points.remove(image(0))
    return {found.base.id for found in map(prober.images.at_hand, points) if found}


def keep_images(context: Context, run: Run, answers: Iterable[NightAnswer]) -> None:
    """Hold the images of a job's answers, in place of those of its last night. A partial run says too little."""
    record = run.record
    if run.is_missing or record.is_unfinished or record.filtered:
        return
    name = OF_ANSWERS + digest_of(record.platform, record.suite, record.category)
    if images := {image_id for answer in answers if answer.names_cause for image_id in answer.images}:
        hold(context.home, name, images)
    else:
        release(context.home, name)
