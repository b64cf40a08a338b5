"""Real PyTorch 2.6.0 and 2.7.1, as images shaped like the old system's and as git repositories of the same trees."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import pytest
from filelock import FileLock

BASE_IMAGE = "docker.io/library/debian:trixie-slim"
CACHE = platformdirs.user_cache_path("torchrepro-acceptance")
REPOSITORY = "localhost/torchrepro-acceptance"
PREFIX = "/miniconda/envs/cpu_torch_build"
INSTALLED_TORCH = f"{PREFIX}/lib/python3.12/site-packages/torch"

# PyTorch 2.6's test harness imports pkg_resources, which later setuptools dropped.
CONDA_PACKAGES = ["python=3.12", "pytorch=2.6.0=cpu*", "setuptools<80", "pip"]
NEXT_PACKAGES = [package.replace("2.6.0", "2.7.1") for package in CONDA_PACKAGES]
TEST_REQUIREMENTS = [
    "expecttest",
    "hypothesis",
    "parameterized",
    "psutil",
    "pytest<8.4",
    "pytest-cpp",
    "pytest-flakefinder",
    "pytest-rerunfailures",
    "pytest-subtests<0.14",
    "pytest-xdist",
    "pyyaml",
    "unittest-xml-reporting",
]
# The published base image lists its sources in deb822 form, a debootstrapped one in one-line form.
FETCH_SOURCE = """
find /etc/apt -name sources.list -o -name '*.sources' | xargs sed -i 's/^deb /deb-src /; s/^Types: deb$/Types: deb-src/'
apt-get update -q && apt-get source --download-only pytorch
"""
UNPACK = """
apt-get update -q && apt-get install -qy xz-utils
mkdir pytorch && tar -xf pytorch_2.6.0*.orig.tar.xz -C pytorch --strip-components=1 --no-same-owner
"""
INSTALL_WHEELS = (
    f"RUN --mount=type=bind,source=wheels,target=/wheels {PREFIX}/bin/python -m pip install --no-index /wheels/*.whl"
)
INSTALL_COMPILER = "RUN apt-get update -q && apt-get install -qy --no-install-recommends g++"
CONTAINERFILE = f"""
FROM {BASE_IMAGE}
COPY env {PREFIX}
{INSTALL_WHEELS}
COPY pytorch /pytorch
WORKDIR /pytorch
"""
# Nothing of the user's git settings, name or clock gets in, so the commit id is the same everywhere.
GIT_ENVIRONMENT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"} | {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "Acceptance", "EMAIL": "acceptance@example.com", "DATE": "2025-01-29T00:00:00Z"}.items()
}


@dataclass(frozen=True)
class RealPyTorch:
    image: str
    upstream: Path
    sha: str


def repository(unpack=UNPACK):
    """Return a git repository of the tree that the script `unpack` makes from Debian's source package."""
    _require("git", "podman")
    upstream = CACHE / f"pytorch-{_digest(FETCH_SOURCE, unpack, GIT_ENVIRONMENT)}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not upstream.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _make_repository(Path(scratch), unpack).rename(upstream)
    return upstream


def prepare():
    """Return the image and the repository, making whichever this recipe has not made before."""
    upstream = repository()
    with FileLock(CACHE / "lock"):
        sha = _run("git", "-C", upstream, "rev-parse", "main")
        image = f"{REPOSITORY}:{_digest(sha, CONDA_PACKAGES, TEST_REQUIREMENTS, CONTAINERFILE)}"
        if not _exists(image):
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _make_environment(Path(scratch), CONDA_PACKAGES)
                _make_image(image, upstream, Path(scratch))
    return RealPyTorch(image, upstream, sha)


def prepare_next(first):
    """Return 2.7.1 as the night after `first`. No source of it is served, so its C++ stays that of 2.6.0."""
    recipe = _digest(first.image, NEXT_PACKAGES)
    upstream, image = CACHE / f"pytorch-{recipe}", f"{REPOSITORY}:{recipe}"
    with FileLock(CACHE / "lock"):
        if not (upstream.exists() and _exists(image)):
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                _make_environment(Path(scratch), NEXT_PACKAGES)
                if not upstream.exists():
                    _commit_next(first, Path(scratch)).rename(upstream)
                _make_image(image, upstream, Path(scratch))
    return RealPyTorch(image, upstream, _run("git", "-C", upstream, "rev-parse", "main"))


def with_package(image, requirement):
    """Return an image that is `image` with a pure-Python package from PyPI installed."""
    derived = f"{REPOSITORY}:derived-{_digest(image, requirement)}"
    if not _exists(derived):
        with tempfile.TemporaryDirectory() as scratch:
            _run(sys.executable, "-m", "pip", "download", "--dest", Path(scratch, "wheels"), requirement)
            _build(derived, f"FROM {image}\n{INSTALL_WHEELS}", Path(scratch))
    return derived


def with_compiler(image):
    """Return an image that is `image` with Debian's C++ compiler."""
    derived = f"{REPOSITORY}:derived-{_digest(image, INSTALL_COMPILER)}"
    if not _exists(derived):
        with tempfile.TemporaryDirectory() as scratch:
            _build(derived, f"FROM {image}\n{INSTALL_COMPILER}", Path(scratch))
    return derived


def with_files(image, files):
    """Return an image that is `image` plus `files`, a map from absolute path to text."""
    derived = f"{REPOSITORY}:derived-{_digest(image, files)}"
    if not _exists(derived):
        with tempfile.TemporaryDirectory() as scratch:
            lines = [f"FROM {image}"]
            for number, (path, text) in enumerate(files.items()):
                Path(scratch, str(number)).write_text(text)
                lines.append(f"COPY {number} {path}")
            _build(derived, "\n".join(lines), Path(scratch))
    return derived


def with_fault(image, module, old, new):
    """Return an image in which `old` has become `new` in one installed file, such as `utils/dlpack.py`."""
    path = f"{INSTALLED_TORCH}/{module}"
    text = _run("podman", "run", "--rm", image, "cat", path)
    assert text.count(old) == 1, f"{old!r} occurs {text.count(old)} times in {path}"
    return with_files(image, {path: text.replace(old, new) + "\n"})


def _make_repository(scratch, unpack):
    _require_base_image()
    for script in (FETCH_SOURCE, unpack):
        _run("podman", "run", "--rm", "-v", f"{scratch}:/out:Z", "-w", "/out", BASE_IMAGE, "sh", "-ec", script)
    tree = scratch / "pytorch"
    for command in (["init", "-b", "main"], ["add", "--force", "."], ["commit", "-qm", "PyTorch 2.6.0"]):
        _run("git", "-C", tree, "-c", "gc.auto=0", *command, env=os.environ | GIT_ENVIRONMENT)
    return tree


def _commit_next(first, scratch):
    """conda-forge's package holds the release's test/ and tools/, and its Python is that of torch/."""
    tree = scratch / "next"
    _run("git", "clone", "--quiet", first.upstream, tree)
    (installed,) = (scratch / "env/conda-meta").glob("pytorch-2*.json")
    package = Path(json.loads(installed.read_text())["extracted_package_dir"])
    for name in ("test", "tools"):
        shutil.rmtree(tree / name)
        shutil.copytree(package / "info/test" / name, tree / name)
    site = package / Path(INSTALLED_TORCH).relative_to(PREFIX).parent
    for path in site.glob("torch/**/*.py"):
        if path != site / "torch/version.py":  # A build writes it.
            (tree / path.relative_to(site)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, tree / path.relative_to(site))
    for command in (["add", "--all", "--force"], ["commit", "-qm", "PyTorch 2.7.1"]):
        _run("git", "-C", tree, "-c", "gc.auto=0", *command, env=os.environ | GIT_ENVIRONMENT)
    return tree


def _make_environment(context, packages):
    _require("micromamba")
    _require_base_image()
    # Downloads happen on the host, whose certificates and mirrors a container would lack.
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    _run(*create, "--prefix", context / "env", "--relocate-prefix", PREFIX, *packages)
    _run(context / "env/bin/python", "-B", "-m", "pip", "wheel", "--wheel-dir", context / "wheels", *TEST_REQUIREMENTS)


def _make_image(image, upstream, context):
    _run("git", "-C", upstream, "checkout-index", "--all", f"--prefix={context}/pytorch/")
    _build(image, CONTAINERFILE, context)


def _build(image, containerfile, context):
    (context / "Containerfile").write_text(containerfile)
    _run("podman", "build", "--layers=false", "--pull=never", "--tag", image, context)


def _require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.fail(f"The acceptance tests need {' and '.join(missing)}: see CONTRIBUTING.md.", pytrace=False)


def _require_base_image():
    if not _exists(BASE_IMAGE):
        pytest.fail(f"The acceptance tests need {BASE_IMAGE}: pull it, or run .ci/prepare.", pytrace=False)


def _exists(image):
    return subprocess.run(["podman", "image", "exists", image]).returncode == 0


def _digest(*recipe):
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]


def _run(*argv, env=None):
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(f"{' '.join(map(str, argv))} exited {done.returncode}:\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout.strip()
