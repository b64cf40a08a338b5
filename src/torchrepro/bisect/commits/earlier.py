"""Where to look for a good end, when none is known."""

from collections.abc import Iterator

from torchrepro.bisect.commits.commit_range import MAX_COMMITS
from torchrepro.bisect.commits.stored_images import StoredImages

_NIGHTS_BACK = 64
_COMMITS_BACK = 16


def earlier_commits(stored_images: StoredImages, bad: str) -> Iterator[str]:
    """Nightlies where there are some, because they have images."""
    mirror = stored_images.context.mirror
    ancestors = mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", mirror.resolve(bad)).split()[1:]
    sources = stored_images.nights_to_try()
    nights = [sha for sha in ancestors if sha in sources][:_NIGHTS_BACK]
    has_only_nights = nights or stored_images.context.config.platform.wheel
    candidates, distance = (nights, 1) if has_only_nights else (ancestors, _COMMITS_BACK)
    while distance < len(candidates):
        yield candidates[distance - 1]
        distance *= 2
    yield from candidates[-1:]
