import json
import platform
import subprocess
import sys
import zipfile

import pytest

from lab import NOX

CALL = """
import json, sys
sys.path.insert(0, "task")
from torchrepro.relay.handler import lambda_handler
print(json.dumps(lambda_handler(json.load(sys.stdin), None)))
"""


@pytest.mark.slow
def test_the_zip_is_reproducible_and_answers_in_a_clean_interpreter(github, tmp_path):
    version = f"--python-version={sys.version_info.major}.{sys.version_info.minor}"
    architecture = f"--architecture={platform.machine().replace('aarch64', 'arm64')}"
    for name in ("a.zip", "b.zip"):
        subprocess.run(
            [*NOX, "-s", "relay-zip", "--", version, architecture, "--output", name], cwd=tmp_path, check=True
        )
    assert (tmp_path / "a.zip").read_bytes() == (tmp_path / "b.zip").read_bytes()
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        archive.extractall(tmp_path / "task")
    clean = [sys.executable, "-I", "-S", "-c", CALL]
    output = subprocess.check_output(clean, input=json.dumps(github.event()), text=True, cwd=tmp_path, env=github.env)
    assert json.loads(output.splitlines()[-1])["statusCode"] == 200
    assert github.payload["relay"] == {"source_repo": "Partner/Backend", "forward_to_hud": True}
