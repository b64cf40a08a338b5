"""Define the nox session that packs the results relay for AWS Lambda."""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

import bootstrap

_MACHINES = {"x86_64": "x86_64", "arm64": "aarch64"}


def register() -> None:
    nox.session(name="relay-zip", venv_backend="none", default=False)(relay_zip)


def relay_zip(session: nox.Session) -> None:
    """Pack the results relay and its pinned dependencies for AWS Lambda."""
    import tomllib

    parser = argparse.ArgumentParser("nox -s relay-zip --", allow_abbrev=False)
    parser.add_argument("--python-version", default="3.13", choices=[f"3.{minor}" for minor in range(11, 16)])
    parser.add_argument("--architecture", default="x86_64", choices=_MACHINES)
    parser.add_argument("--output", type=Path, default=bootstrap.ROOT / "dist" / "results-relay.zip")
    options = parser.parse_args(session.posargs)
    requirements = tomllib.loads(bootstrap.PYPROJECT.read_text("utf-8"))["project"]["optional-dependencies"]["relay"]
    with tempfile.TemporaryDirectory() as folder:
        session.run(
            *(sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"),
            *("--no-warn-conflicts", "--only-binary=:all:", "--implementation=cp"),
            f"--python-version={options.python_version}",
            *(f"--platform={tag}" for tag in _platforms(options.python_version, _MACHINES[options.architecture])),
            *(f"--target={folder}", f"--constraint={bootstrap.CONSTRAINTS}", *requirements),
            log=False,
        )
        output = Path(session.invoked_from, options.output.expanduser())
        _write(output, _contents(Path(folder)))
    print(output)


def _platforms(python_version: str, machine: str) -> list[str]:
    # Lambda runs 3.11 on Amazon Linux 2 and later versions on 2023. pip does not infer the older glibc tags.
    glibc = 26 if python_version == "3.11" else 34
    return [*(f"manylinux_2_{minor}_{machine}" for minor in range(glibc, 16, -1)), f"manylinux2014_{machine}"]


def _contents(installed: Path) -> dict[str, bytes]:
    source = bootstrap.ROOT / "src"
    files = {path.relative_to(installed).as_posix(): path for path in installed.rglob("*") if path.is_file()}
    files |= {path.relative_to(source).as_posix(): path for path in source.glob("torchrepro/relay/*.py")}
    files["torchrepro/data/config/relay.json"] = bootstrap.ROOT / "config" / "relay.json"
    # Scripts name the interpreter that installed them, and RECORD holds their hashes.
    kept = [name for name in files if not name.startswith("bin/") and not name.endswith(".dist-info/RECORD")]
    return {"torchrepro/__init__.py": b"", **{name: files[name].read_bytes() for name in kept}}


def _write(output: Path, contents: dict[str, bytes]) -> None:
    """Write the zip with a fixed order, date and mode, so that the same sources give the same bytes."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(output, "w") as archive:
        for name in sorted(contents):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, contents[name], zipfile.ZIP_DEFLATED)
