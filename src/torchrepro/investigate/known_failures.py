"""Known failures. They label triage, and never change a conclusion."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct

from torchrepro.config.loader import Config, load_cells, load_layers
from torchrepro.model.fields import Name, Reason
from torchrepro.model.record import Case
from torchrepro.model.testid import parse_test_id
from torchrepro.util.errors import UsageError

FILE = "known_failures.yml"


def _pattern(text: str) -> str:
    """A test id in any of its forms, in which * stands for anything."""
    return parse_test_id(text.replace("*", "_STAR_")).replace("_STAR_", "*")


class KnownFailure(Struct, frozen=True):
    test: Annotated[str, Meta(extra={"parse": _pattern})]
    reason: Reason
    message: str = ""

    def covers(self, case: Case) -> bool:
        pattern = self.test.replace("[", "[[]")
        return (fnmatchcase(case.id, pattern) or fnmatchcase(case.id, f"{pattern}::*")) and self.message in case.message


def load_known(config: Config) -> tuple[KnownFailure, ...]:
    user_folder = config.folders[0] if len(config.folders) > 1 else None
    known = load_layers(user_folder, FILE, dict[Name, tuple[KnownFailure, ...]])
    for platform in known.keys() - set(config.platform_names):
        try:
            load_cells(platform, user_folder)
        except UsageError as error:
            raise UsageError(f"{FILE}: there is no platform '{platform}'.", error.fix) from None
    names = dict.fromkeys((config.name, config.builder, config.family))
    return tuple(entry for name in names for entry in known.get(name, ()))


def reason_for(case: Case, known: Sequence[KnownFailure]) -> str | None:
    return next((entry.reason for entry in known if entry.covers(case)), None)
