"""Pack torch into a wheel in dist/, with setuptools' habits."""

import base64
import hashlib
import runpy
import shutil
import sysconfig
import zipfile
from pathlib import Path

STAGING = Path("build/lib.sample")
PACKAGE_DATA = ["lib/*", "*.pyi"]


def find_packages(folder):
    """A folder with no __init__.py is left out, with all that is under it."""
    if "." not in folder.name and (folder / "__init__.py").is_file():
        yield folder
        for entry in folder.iterdir():
            yield from find_packages(entry)


def stage():
    """Nothing is ever taken out of the staging folder, and the wheel gets all of it."""
    modules = [path for package in find_packages(Path("torch")) for path in package.glob("*.py") if path.is_file()]
    for path in [*modules, *(path for pattern in PACKAGE_DATA for path in Path("torch").glob(pattern))]:
        (STAGING / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, STAGING / path)
    staged = (path for path in sorted(STAGING.rglob("*")) if path.is_file())
    return {path.relative_to(STAGING).as_posix(): path.read_bytes() for path in staged}


def record_line(name, content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def main():
    version = runpy.run_path("torch/version.py")["__version__"]
    tag = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
    info = f"torch-{version}.dist-info"

    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: build_wheel\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    files = stage() | {name: text.encode() for name, text in metadata.items()}
    record = "".join(record_line(name, content) for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel = Path("dist", f"torch-{version}-{tag}.whl")
    wheel.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    print(f"Successfully built {wheel.name}")


if __name__ == "__main__":
    main()
