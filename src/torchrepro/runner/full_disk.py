"""Drop the failures that a full disk caused. Such a test has no result yet, and counts as unreported."""

import re

from torchrepro.model.record import Case
from torchrepro.model.testid import is_case
from torchrepro.results.cases import ONLY_IN_LOG, Results

_NO_SPACE = re.compile(
    r"No space left on device|Disk quota exceeded|not enough space on the disk|disk is full"
    r"|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+"  # torch.save does not say why.
)


def drop_failures(results: Results, is_full: bool) -> None:
    """Remove the failures that a full disk caused. `is_full` says that it surely filled during the command."""
    for key, case in list(results.cases.items()):
        if case.status == "failed" and _is_disk_fault(case, is_full):
            del results.cases[key]
            if is_case(case.id):
                results.unreported += 1


def _is_disk_fault(case: Case, is_full: bool) -> bool:
    # A process that cannot write its report or its log leaves a failure that has no error of its own.
    if not is_case(case.id) or "failed" not in case.attempts or case.message == ONLY_IN_LOG:
        return is_full
    return bool(_NO_SPACE.search(case.message) or _NO_SPACE.search(case.details))
