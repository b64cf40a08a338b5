"""Build and test PyTorch commits: scripts/nox -s SESSION -- OPTIONS"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent / "scripts"))
import bootstrap

bootstrap.enter("nox")

import checks
import relay_zip
from torchrepro.cli.sessions import register

register(Path(bootstrap.invoked_from()))
checks.register()
relay_zip.register()
