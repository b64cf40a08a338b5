"""Keep an image that holds a login out of the registry. Earlier releases left a proxy's in theirs."""

import json
import re
from urllib.parse import unquote

from torchrepro.engine.podman import checked
from torchrepro.util.errors import UsageError
from torchrepro.util.text import PROXY_VARIABLES, login_of, without_logins

_SSH_USER = re.compile(r"ssh://[\w.-]+@")


def refuse_logins(image: str) -> None:
    config = json.loads(checked("image", "inspect", "--", image))[0].get("Config") or {}
    variables = (entry.partition("=")[::2] for entry in config.get("Env") or ())
    labels = ((name, unquote(value)) for name, value in (config.get("Labels") or {}).items())
    for kind, entries in (("variable", variables), ("label", labels)):
        for name, value in entries:
            text = _SSH_USER.sub("", value)
            if without_logins(text) != text or (name in PROXY_VARIABLES and login_of(text)):
                raise UsageError(
                    f"The image {image[:12]} holds a login in its {kind} {name}, so it is not pushed.",
                    "Build it again with --no-cache. If it was ever pushed, change that password.",
                )
