"""Downloads that torchrepro makes itself, on the platform's network."""

from torchrepro.engine.network import read_ca_bundle
from torchrepro.util.paths import user_path
from torchrepro.util.web import Downloader
from torchrepro.workspace.context import Context


def downloader(context: Context, fix: str) -> Downloader:
    if not (name := context.config.platform.ca_bundle):
        return Downloader(fix)
    bundle = user_path(context.workspace.cwd, name)
    read_ca_bundle(bundle)  # This says what is wrong with a bundle, where requests would blame the server.
    return Downloader(fix, bundle)
