"""The options of a night's investigation."""

from torchrepro.options import values
from torchrepro.options.declaration import Group, Option, declare


def own_repository(text: str) -> str:
    name = values.matching(r"[A-Za-z0-9][A-Za-z0-9_-]*/(?!\.\.?$)[A-Za-z0-9_.-]+", "OWNER/REPO, such as team/ci")(text)
    if name.lower().removesuffix(".git") == "pytorch/pytorch":
        raise ValueError("expected a repository of your own; for upstream, the report has a draft to send by hand")
    return name


class InvestigateOptions(Group):
    """What follows a red night."""

    investigate: bool = declare(False, Option("afterwards, bisect the new failures, within --max-time"))
