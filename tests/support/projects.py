"""A small project that depends on the sample. Its tests read knobs as `knobs.py` does, its own and torch's."""

from lab import Upstream

# A real backend would have to be installed in each image. The acceptance tests use setuptools.
_BACKEND = """
import pathlib, subprocess, zipfile

def build_editable(folder, *_, **__):
    import torch
    for source in pathlib.Path().glob("csrc/*.cpp"):
        subprocess.run(["c++", "-shared", "-fPIC", source, "-o", f"mine/{source.stem}.so"], check=True)
    needs = "".join(f"Requires-Dist: {line}\\n" for line in pathlib.Path("needs.txt").read_text().splitlines())
    files = {
        "mine.pth": str(pathlib.Path.cwd()),
        "mine-1.dist-info/METADATA": f"Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n{needs}",
        "mine-1.dist-info/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
        "mine-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(f"{folder}/mine-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "mine-1-py3-none-any.whl"
"""
_PACKAGE = """import ctypes, importlib, importlib.util, pathlib

def own(name):
    library, module = pathlib.Path(__file__).with_name(f"{name}.so"), f"mine.knob_{name}"
    if library.exists():
        return ctypes.CDLL(str(library)).value()
    return importlib.import_module(module).value() if importlib.util.find_spec(module) else 0
"""
FILE = "tests/test_mine.py"
FILES = {
    "pyproject.toml": '[build-system]\nrequires = ["torch==0.1"]\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": _BACKEND,
    "needs.txt": "torch==0.1\n",  # It must get the torch under test all the same.
    "mine/__init__.py": _PACKAGE,
    FILE: """from mine import own
from torch.knobs import native, python

def test_ours(): assert not own("ours")
def test_theirs(): assert not python("a") + native("a")
def test_together(): assert not (own("both") and python("both"))
""",
}


def case(name):
    return f"suite/{FILE}::test_{name}"


def own(name, value=1):
    return {f"mine/knob_{name}.py": f"def value():\n    return {value}\n"}


def extension(name, value=1):
    return {f"csrc/{name}.cpp": f'extern "C" int value() {{ return {value}; }}\n'}


def new_repository(folder, files):
    folder.mkdir(parents=True)
    repository = Upstream(folder)
    repository.git("init", "--quiet", "--initial-branch=main")
    repository.first = repository.commit(files)
    return repository


def new_project(folder, files=()):
    return new_repository(folder, FILES | dict(files))


def offline(wheels):
    """The variables with which the host engine's pip finds pytest."""
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_NO_COMPILE": "0", "PIP_CONFIG_FILE": "/dev/null"}
