"""Keep the secrets in a command's options off the shared disk. They reach its jobs in one variable, through Slurm."""

from collections.abc import Callable, Mapping

from torchrepro.cli.remote.messages import Texts
from torchrepro.model.variables import as_shown
from torchrepro.util.text import without_credentials

SECRETS = "TORCHREPRO_SLURM_SECRETS"


def _public(option: str, text: str) -> str:
    return as_shown(text) if option == "env" else without_credentials(text)


def _changed(texts: Texts, change: Callable[[str, str], str]) -> Texts:
    return {
        option: [change(option, one) for one in text] if isinstance(text, list) else change(option, text)
        for option, text in texts.items()
    }


def secrets_in(texts: Texts) -> dict[str, str]:
    """Return each value that holds a secret, by what is left of it without."""
    values = ((option, one) for option, text in texts.items() for one in (text if isinstance(text, list) else [text]))
    return {_public(option, text): text for option, text in values if _public(option, text) != text}


def without_secrets(texts: Texts) -> Texts:
    return _changed(texts, _public)


def with_secrets(texts: Texts, secrets: Mapping[str, str]) -> Texts:
    return _changed(texts, lambda option, text: secrets.get(text, text) if option == "env" or ":" in text else text)
