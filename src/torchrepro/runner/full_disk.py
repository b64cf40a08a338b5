"""Which failures are those of a full disk. They are no result: the test has yet to be run."""

import re

from torchrepro.model.record import Case
from torchrepro.model.testid import is_case
from torchrepro.results.cases import ONLY_IN_LOG, Results

_NO_SPACE = re.compile(
    r"No space left on device|Disk quota exceeded|not enough space on the disk|disk is full"
    r"|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+"  # torch.save does not say why.
)


def drop_its_failures(results: Results, is_full: bool) -> None:
    """`is_full` says that the disk is known to have filled during the command."""
    for key in [key for key, case in results.cases.items() if case.status == "failed" and _is_its(case, is_full)]:
        results.unreported += is_case(results.cases.pop(key).id)


def _is_its(case: Case, is_full: bool) -> bool:
    # A process that cannot write its report or its log leaves a failure that has no error of its own.
    if not is_case(case.id) or "failed" not in case.attempts or case.message == ONLY_IN_LOG:
        return is_full
    return bool(_NO_SPACE.search(case.message) or _NO_SPACE.search(case.details))
