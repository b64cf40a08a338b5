"""Read config/rhel_allowlist.yml, which says who may post and whose results go on to the HUD.

It goes by name, so remove a partner whose repository is renamed or deleted: another may take the name.
"""

from typing import Any

import msgspec
import yaml
from msgspec import UNSET, UnsetType

from torchrepro.relay.messages import Decision, Repository
from torchrepro.relay.tokens import Sender
from torchrepro.relay.web import Refusal


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One partner. A misspelt or blank `refs` would admit every branch, so both are errors."""

    repo: Repository
    forward_to_hud: Any = False
    refs: list[str] | UnsetType = UNSET
    workflows: list[str] | UnsetType = UNSET

    def admits(self, sender: Sender) -> bool:
        return (
            self.repo.lower() == sender.repository.lower()
            and (self.refs is UNSET or sender.ref in self.refs)
            and (self.workflows is UNSET or sender.workflow in self.workflows)
        )


class _File(msgspec.Struct):
    allowed_repos: list[Repository | Entry] | None


def parse_allowlist(data: bytes) -> list[Entry]:
    try:
        listed = msgspec.convert(yaml.safe_load(data), _File).allowed_repos or []
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise ValueError(error) from error
    return [Entry(entry) if isinstance(entry, str) else entry for entry in listed]


def decide(entries: list[Entry], sender: Sender) -> Decision:
    """Admit the sender or raise a 403. Its result is forwarded only if every entry that matches says so."""
    own = [entry for entry in entries if entry.admits(sender)]
    if not own:
        raise Refusal(403, f"The allowlist does not admit {sender.repository} from this ref and workflow.")
    return Decision(sender.repository, all(entry.forward_to_hud is True for entry in own))
