"""Read known_failures.yml. Its entries label failures and may change an exit code, but never a conclusion."""

from collections.abc import Sequence
from datetime import date
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct

from torchrepro.config.loader import Config, load_cells, load_layers
from torchrepro.model.fields import Name, Reason
from torchrepro.model.record import Case, now
from torchrepro.model.testid import join_id, parse_test_id
from torchrepro.results.frames import read_traceback
from torchrepro.util.errors import UsageError

FILE = "known_failures.yml"
_Day = Annotated[date, Meta(extra={"parse": date.fromisoformat, "means": "a date such as 2027-01-31"})]


def _pattern(text: str) -> str:
    """Normalise a test id in any of its forms, in which * matches anything."""
    return parse_test_id(text.replace("*", "_STAR_")).replace("_STAR_", "*")


class KnownFailure(Struct, frozen=True):
    """One entry of known_failures.yml."""

    test: Annotated[str, Meta(extra={"parse": _pattern})]
    reason: Reason
    message: str = ""
    issue: str = ""
    expires: _Day | None = None

    @property
    def has_expired(self) -> bool:
        """Whether the day in `expires` has ended, in UTC."""
        return self.expires is not None and self.expires < now().date()

    @property
    def explanation(self) -> str:
        return f"{self.reason.strip()} {self.issue}".strip()

    def names(self, test: str) -> bool:
        """Whether the entry's pattern matches this test, or its class or file."""
        pattern = self.test.replace("[", "[[]")
        return fnmatchcase(test, pattern) or fnmatchcase(test, join_id(pattern, "*"))

    def covers(self, case: Case) -> bool:
        """Whether the entry names the case and, if it has a message, the case failed with that."""
        # An operator test's own message may name only the sample that it failed on.
        return self.names(case.id) and (
            self._is_in(case.message) or self._is_in(read_traceback(case.details).exception)
        )

    def _is_in(self, text: str) -> bool:
        """Whether the text has the entry's message, with any white space, as YAML and web pages change that."""
        return " ".join(self.message.split()) in " ".join(text.split())


def load_known(config: Config) -> tuple[KnownFailure, ...]:
    """Load the entries for the configured platform, the one that builds for it, and its family."""
    user_folder = config.folders[0] if len(config.folders) > 1 else None
    known = load_layers(user_folder, FILE, dict[Name, tuple[KnownFailure, ...]])
    for platform in known.keys() - set(config.platform_names):
        try:
            load_cells(platform, user_folder)
        except UsageError as error:
            raise UsageError(f"{FILE}: there is no platform '{platform}'.", error.fix) from None
    names = dict.fromkeys((config.name, config.builder, config.family))
    return tuple(entry for name in names for entry in known.get(name, ()))


def entry_for(case: Case, known: Sequence[KnownFailure]) -> KnownFailure | None:
    """Find the first entry that covers the case and has not expired."""
    return next((entry for entry in known if entry.covers(case) and not entry.has_expired), None)
