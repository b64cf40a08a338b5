"""Pack the Python sources and the built library into a wheel in dist/."""

import base64
import hashlib
import subprocess
import sysconfig
import zipfile
from pathlib import Path


def head_commit():
    # In a container, the checkout often belongs to another user.
    command = ["git", "-c", f"safe.directory={Path.cwd()}", "rev-parse", "HEAD"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def record_line(name, content):
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def main():
    commit = head_commit()
    version = f"{Path('version.txt').read_text().strip()}+git{commit[:7]}"
    tag = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
    info = f"torch-{version}.dist-info"

    files = {path.as_posix(): path.read_bytes() for path in sorted(Path("torch").rglob("*.py"))}
    files["torch/lib/libtorch.so"] = Path("build/lib/libtorch.so").read_bytes()
    files["torch/lib/native_functions.yaml"] = Path("aten/src/ATen/native/native_functions.yaml").read_bytes()
    generated = {
        "torch/version.py": f"__version__ = {version!r}\ngit_version = {commit!r}\ncuda = None\nhip = None\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: build_wheel\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    files |= {name: text.encode() for name, text in generated.items()}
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
