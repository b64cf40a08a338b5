"""The host engine: the same steps in a virtual environment, with no isolation.

An image is a folder with a virtual environment and a checkout. A step gets a folder of its own, whose environment sees
the image's packages and whose checkout links to the image's, apart from a private copy of test/ and tools/.

A step's temporary and cache folders start empty and are removed when it ends, as in a container, so that no step runs
code that another commit generated. A platform's `env` can set one of `_CACHE_VARIABLES` to share it on purpose. No
limit but the timeout applies, and there is no registry.
"""

import os
import platform
import re
import secrets
import shlex
import shutil
import site
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from torchrepro.config.schema import GpuAccess
from torchrepro.engine import orphans
from torchrepro.engine.base import BARE, HostPython, Placement, Recipe, Remote
from torchrepro.engine.folder_store import FolderEngine, FolderImage
from torchrepro.engine.gpus import choosing, visibility_variables
from torchrepro.engine.network import Network
from torchrepro.model.plan import CHECKOUT, PACKAGES, SUITE, SUITE_LAYER, Step
from torchrepro.model.variables import as_stored, has_secret_name
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.masking import tokens_in
from torchrepro.util.process import Watch, attend, capture, stream
from torchrepro.util.signals import shielded
from torchrepro.util.text import credentials_in, without_credentials

_WITHHELD = re.compile(
    r"CI|PYTHON(PATH|HOME|OPTIMIZE)|VIRTUAL_ENV|PYTEST_.*|PYTORCH_.*|TESTS?_.*|CONTINUE_THROUGH_ERROR|ACTIONS_.*|GITHUB_.*"
    r"|RHEL_SUBSCRIPTION_.*|QUAY_.*|.*(TOKEN|SECRET|PASSWORD|_KEY|WEBHOOK).*"
)
# Of the variables that a step inherits, those that can change a result.
_INFLUENTIAL = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|CUDA|CUBLAS|CUDNN|NCCL|RCCL|GLOO|HIP|HSA|ROCM|MIOPEN|TRITON|LC)_.*"
    r"|TORCH(?!REPRO).*|PYTHON.*|LD_(LIBRARY_PATH|PRELOAD)|MALLOC_.*|LANG|TZ|CC|CXX|(ZE|SYCL|ONEAPI)_.*"
)
# With those, all that a step on a PyTorch of --torch inherits. These only say where things are.
_NEEDED = re.compile(
    r"HOME|USER|LOGNAME|SHELL|TERM|(CONDA|XDG|PIP|SSL)_.*|HF_(HOME|ENDPOINT)|.*_(PROXY|CA_BUNDLE)|(C|LIBRARY_)PATH",
    re.IGNORECASE,
)
_PATH_OR_COMMIT = re.compile(r"(\A|[=:])[/\\]|\A[0-9a-f]{40}\Z")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "MIOPEN_CUSTOM_CACHE_DIR",
    "MIOPEN_USER_DB_PATH",
)
# A socket's path holds about 100 bytes. Our folder takes 30 of them, and multiprocessing 32.
_LONGEST_TEMPORARY = 40
_BASE_SCRIPTS = Path(sys.base_prefix, "bin")  # Of the Python whose packages every step sees.
_PYTHON_SCRIPT = re.compile(rb"#!(/bin/sh\n'''exec')?.*python")  # pip writes the longer form for a long path.
# For an environment of the user's. The second is for docker/scripts/measure.py.
_READ_ONLY = {"PYTHONDONTWRITEBYTECODE": "1", "TORCHREPRO_READ_ONLY": "1"}
_LAYERS = "layers.pth"
_PIP_SCRIPT = '#!/usr/bin/env python\nimport runpy\n\nrunpy.run_module("pip", run_name="__main__")\n'


def _in_venv(root: Path, what: str) -> Path:
    return Path(sysconfig.get_path(what, "venv", {"base": root / "venv", "platbase": root / "venv"}))


def _site_in(root: Path) -> Path:
    """Find the site-packages of a folder's environment, which may be of another Python than ours."""
    return next(root.glob("venv/lib/*/site-packages"), _in_venv(root, "purelib"))


def _make_venv(root: Path, python: HostPython | None) -> None:
    if python is None:
        venv.EnvBuilder(system_site_packages=True, symlinks=os.name == "posix").create(root / "venv")
    elif (made := capture([python.executable, "-ISB", "-m", "venv", "--without-pip", str(root / "venv")])).code:
        raise InfraError(f"{python.executable} cannot make a virtual environment:\n{made.complaint}")


def _can_borrow_pip() -> bool:
    """Say whether the Python behind every step has a pip, which saves the seconds that installing one takes."""
    return os.name == "posix" and any(Path(path, "pip").is_dir() for path in site.getsitepackages([sys.base_prefix]))


def temporary_parent() -> Path:
    """Choose where steps get their temporary folders: TMPDIR, or /tmp if that is too long for a socket."""
    folder = tempfile.gettempdir()
    is_too_long = os.name == "posix" and len(os.fsencode(folder)) > _LONGEST_TEMPORARY
    return Path("/tmp" if is_too_long and os.access("/tmp", os.W_OK) else folder)


def _site_line(folder: Path) -> str:
    """Write the .pth line that adds a folder. It is ASCII, because Python reads it in the locale's encoding."""
    return f"import os, site; site.addsitedir(os.fsdecode({os.fsencode(folder)!r}))\n"


def _layer_lines(layers: Sequence[Path]) -> Iterator[str]:
    """Write the lines that add the layers. As in an image, a package's .pth file hides that of an earlier install."""
    seen = {Path(_LAYERS).stem}
    for folder in map(_site_in, layers):
        yield f"import os, sys; sys.path.append(os.fsdecode({os.fsencode(folder)!r}))\n"
        files = {file: re.sub(r"-\d.*", "", file.stem) for file in sorted(folder.glob("*.pth"))}
        for file in (file for file, package in files.items() if package not in seen):
            yield f"import os, site; site.addpackage(*os.path.split(os.fsdecode({os.fsencode(file)!r})), None)\n"
        seen.update(files.values())


class HostEngine(FolderEngine):
    """Runs each step in a virtual environment on top of this Python's packages, with the host's compilers."""

    name = "host"
    isolated = False
    runs_images = False
    note = "The host engine ran this: it was not isolated, and no limit but the timeout applied."

    def __init__(
        self, folder: Path, access: GpuAccess | None, network: Network | None = None, secret_names: Collection[str] = ()
    ) -> None:
        super().__init__(folder)
        self.secret_names = secret_names  # Withheld from every step that is not given them.
        self.network = network or Network()
        self.access = access

    def require(self, job: Literal["build", "push"]) -> None:
        if job == "push":
            raise UsageError("The host engine cannot push.", "Use podman or Docker, or leave out --push.")

    def version(self) -> str:
        return f"Python {platform.python_version()}"

    def _inherited(self) -> dict[str, str]:
        """Return the host's variables that a step inherits."""
        visible = [name for stage in visibility_variables(self.access) for name in stage]
        withheld = {*visible, *self.secret_names, *_CACHE_VARIABLES}
        return {
            name: value
            for name, value in os.environ.items()
            if not (name in withheld or _WITHHELD.fullmatch(name) or has_secret_name(name))
        }

    def variables(self) -> tuple[str, ...]:
        inherited = sorted(self._inherited().items())
        return tuple(
            f"{name}={as_stored('host', name, value)}" for name, value in inherited if _INFLUENTIAL.fullmatch(name)
        )

    def secrets(self) -> list[str]:
        values = self._inherited().values()
        tokens = (value for value in values if tokens_in(value) and not _PATH_OR_COMMIT.search(value))
        return [*tokens, *(part for value in values for part in credentials_in(value))]

    def as_in_image(self, output: str) -> str:
        output = re.sub(re.escape(f"{self._root('')}{os.sep}") + r"[\w.-]+", "", output)
        return re.sub(re.escape(str(temporary_parent() / "torchrepro-")) + r"[\w-]+", "/tmp", output)

    def _is_whole(self, image: FolderImage) -> bool:
        # A virtual environment stops working when the Python that made it is gone.
        return all(shutil.which("python", path=_in_venv(self._root(layer), "scripts")) for layer in image.layers)

    def _stored(self, ref: str) -> FolderImage | None:
        return FolderImage(BARE, [], {}) if ref == BARE else super()._stored(ref)

    def _require(self, ref: str) -> FolderImage:
        if (image := self._stored(ref)) is None:
            raise InfraError(f"The host engine has no image {ref}.", "Run `torchrepro build --engine host`.")
        return image

    def pull(self, remote: Remote, scratch: Path) -> None:
        """Do nothing, since it cannot run a registry's images."""

    def _translated(self, step: Step, placement: Placement) -> tuple[list[str], dict[str, str], Path]:
        """Return the step's command, variables and working folder, with container paths made local."""
        root = self._root(placement.name)
        known = (CHECKOUT, SUITE, SUITE_LAYER, *(mount.target for mount in step.needs.mounts))

        starts = re.compile(rf"(?:\A|(?<==))(?:{'|'.join(map(re.escape, known))})(?=/|\Z)")  # As in --option=PATH.

        def here(text: str) -> str:
            return starts.sub(lambda path: str(root / path[0][1:]), text)

        program = str(_in_venv(root, "scripts") / "python") if step.argv[0] == "python" else step.argv[0]
        env = {name: here(value) for name, value in step.env.items()}
        env |= choosing(self.access, placement.gpus, env)
        return [program, *map(here, step.argv[1:])], env, root / step.workdir[1:]

    def command(self, step: Step, placement: Placement) -> list[str]:
        argv, env, cwd = self._translated(step, placement)
        return ["env", "-C", str(cwd), *(f"{name}={value}" for name, value in env.items()), *argv]

    @contextmanager
    def _private_folders(self, placement: Placement) -> Iterator[dict[str, str]]:
        """Create the step's temporary and cache folders, and yield the variables that name them."""
        caches = self._root(placement.name) / "caches"
        temporary = tempfile.mkdtemp(prefix=f"torchrepro-{placement.owner}-", dir=temporary_parent())
        try:
            variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), temporary)
            for name in _CACHE_VARIABLES:
                (caches / name.lower()).mkdir(parents=True)
                variables[name] = str(caches / name.lower())
            yield variables
        finally:
            with shielded():
                orphans.kill(orphans.mark(placement.owner, placement.name))  # First, or they may write again.
                for folder in (temporary, caches):
                    shutil.rmtree(folder, ignore_errors=True)

    def prepare(
        self, step: Step, placement: Placement, folders: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str], Path]:
        """Lay out the step's folder. Returns its command, whole environment and working folder."""
        image = self._below[placement.name] = self._require(step.image)
        root = self._root(placement.name)
        layers = [self._root(layer) for layer in image.layers]
        scripts = _lay_out_python(step, placement, root, layers)
        if checkout := _topmost(layers, CHECKOUT):
            _lay_out_checkout(checkout, root / CHECKOUT[1:], copy_all=placement.keep)
        if suite := _topmost(layers, SUITE):
            shutil.copytree(suite, root / SUITE[1:], symlinks=True)
        if (inputs := _topmost(layers, SUITE_LAYER)) and placement.keep:
            shutil.copytree(inputs, root / SUITE_LAYER[1:], symlinks=True)
        elif inputs:
            _link(root, root / SUITE_LAYER[1:], inputs)
        for mount in step.needs.mounts:
            _link(root, root / mount.target[1:], placement.source(mount))
        argv, env, cwd = self._translated(step, placement)
        inherited = self._inherited()
        if placement.python and not placement.interactive and os.name == "posix":  # So a replay misses no difference.
            inherited = {
                key: inherited[key] for key in inherited if _INFLUENTIAL.fullmatch(key) or _NEEDED.fullmatch(key)
            }
        inherited |= {name: os.environ[name] for name in placement.secrets}
        env |= placement.given_secrets
        network = self.network.for_step(step.kind)
        inherited |= network.variables(network.ca_folder, network.private_folder(placement.name))
        for name, setting in (("PIP_CERT", network.ca_bundle), ("PIP_INDEX_URL", network.pip_index)):
            if setting:  # pip would prefer the host's variable.
                inherited.pop(name, None)
        path = os.pathsep.join([*map(str, scripts), os.environ.get("PATH", "")])
        if placement.python and placement.python.sites:
            env |= _READ_ONLY
        if sys.platform == "win32":  # It would look in System32, where bash is WSL's, and then on our own PATH.
            argv[0] = shutil.which(argv[0], path=path) or argv[0]
        mark = orphans.mark(placement.owner, placement.name)
        return argv, {**inherited, **folders, "PATH": path, **env, orphans.MARK: mark}, cwd

    def run(self, step: Step, placement: Placement, watch: Watch) -> int | None:
        code = None
        try:
            with self._private_folders(placement) as folders:
                argv, env, cwd = self.prepare(step, placement, folders)
                with self.network.for_step(step.kind).laid_out(placement.name, {}):
                    code = _stream_step(step, argv, watch, env, cwd)
            return 128 - code if code and code < 0 else code  # As a container reports a signal.
        finally:
            if code != 0 or not placement.keep:
                shutil.rmtree(self._root(placement.name), ignore_errors=True)

    def interact(self, step: Step, placement: Placement) -> int:
        try:
            with self._private_folders(placement) as folders:
                argv, env, cwd = self.prepare(step, placement, folders)
                with self.network.for_step(step.kind).laid_out(placement.name, {}):
                    return attend(argv, env, cwd)
        finally:
            self.remove_owned(placement.owner)

    def fault(self, code: int, log_tail: str) -> str | None:
        return None

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        # The runner's own packages and compilers stand in for the Dockerfile.
        root = self._root(f"toolchain-{recipe.context.parent.name}-{recipe.context.name[-8:]}")
        without_pip = ["--without-pip"] if _can_borrow_pip() else []
        return [sys.executable, "-m", "venv", "--system-site-packages", *without_pip, str(root / "venv")]

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        command = self.toolchain_command(recipe)
        code = stream(command, watch, recipe.timeout)
        if code == 0:
            if _can_borrow_pip():
                _write_pip_scripts(Path(command[-1], "bin"))
            self._store(FolderImage(secrets.token_hex(32), [Path(command[-1]).parent.name], {}), recipe.ref)
        return code

    def remove_owned(self, owner: str) -> None:
        orphans.kill(orphans.mark(owner))
        for folder in temporary_parent().glob(f"torchrepro-{owner}-*"):
            shutil.rmtree(folder, ignore_errors=True)
        self._remove_roots(owner)


def _lay_out_python(step: Step, placement: Placement, root: Path, layers: Sequence[Path]) -> list[Path]:
    """Make the step's environment, which sees the packages below it. Returns the folders for its PATH."""
    python = placement.python
    _make_venv(root, python)
    mounted = [root / PACKAGES[1:] for mount in step.needs.mounts if mount.target == PACKAGES]
    lent = list(map(Path, python.sites)) if python else []
    first = "import sys; sys.dont_write_bytecode = True\n" if lent else ""  # Unlike the variable, it holds under -I.
    sites = "".join((*map(_site_line, mounted), *_layer_lines(layers), *map(_site_line, lent)))
    (_site_in(root) / _LAYERS).write_text(first + sites, encoding="ascii")
    scripts = [*(folder / "bin" for folder in mounted), *(_in_venv(x, "scripts") for x in layers)]
    scripts += [Path(python.scripts)] if python and python.scripts else []
    if os.name == "posix" and (step.kind == "command" or placement.interactive):
        _adopt_scripts(_in_venv(root, "scripts"), scripts if python else [*scripts, _BASE_SCRIPTS])
    return [_in_venv(root, "scripts"), *scripts]


def _stream_step(step: Step, argv: list[str], watch: Watch, env: Mapping[str, str], cwd: Path) -> int | None:
    """Run a step's command. A user's check that cannot be executed ends with 126 or 127, as in a shell."""
    try:
        return stream(argv, watch, step.needs.timeout, env=env, cwd=cwd)
    except OSError as error:
        if step.kind != "command" or (error.filename != argv[0] and not hasattr(error, "winerror")):
            raise
        for log in filter(None, (watch.log, watch.unmasked)):
            log.write_text(f"{without_credentials(step.argv[0])}: {error.strerror}\n", encoding="utf-8")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _write_pip_scripts(folder: Path) -> None:
    """Give steps a `pip` of their own. The next one on PATH would install into the user's environment."""
    for name in ("pip", "pip3"):
        (folder / name).write_text(_PIP_SCRIPT, encoding="ascii")
        (folder / name).chmod(0o755)


def _adopt_scripts(own: Path, folders: Iterable[Path]) -> None:
    """Write launchers that run the layers' scripts with the step's Python.

    pytest and torchrun name the Python that installed them, which has another torch than the step's, or none.
    """
    for script in (script for folder in folders for script in folder.glob("*")):
        with suppress(OSError), script.open("rb") as file:
            if _PYTHON_SCRIPT.match(file.read(1000)):
                line = shlex.join(["exec", str(own / "python"), str(script)])
                with (own / script.name).open("xb") as launcher:  # The first of a name wins, as on PATH.
                    launcher.write(os.fsencode(f'#!/bin/sh\n{line} "$@"\n'))
                (own / script.name).chmod(0o755)


def _topmost(layers: Iterable[Path], folder: str) -> Path | None:
    return next(filter(Path.is_dir, (layer / folder[1:] for layer in layers)), None)


def _lay_out_checkout(image: Path, own: Path, copy_all: bool) -> None:
    own.mkdir()
    for entry in image.iterdir():
        # run_test.py resolves its own path and writes beside it, and tools/ finds the tests from its own path.
        if entry.is_dir() and (copy_all or entry.name in ("test", "tools", ".additional_ci_files")):
            shutil.copytree(entry, own / entry.name, symlinks=True)
        elif entry.is_dir():
            _link_folder(own / entry.name, entry)
        else:
            shutil.copy2(entry, own / entry.name, follow_symlinks=False)


def _link_folder(link: Path, folder: Path) -> None:
    if sys.platform == "win32":  # A symbolic link takes a privilege there, and a junction does not.
        import _winapi

        _winapi.CreateJunction(str(folder), str(link))
    else:
        link.symlink_to(folder, target_is_directory=True)


def _link(root: Path, target: Path, source: Path) -> None:
    """Stand in for a mount: link a folder, or copy a file."""
    if not target.parent.resolve().is_relative_to(root.resolve()):
        raise InfraError(f"The host engine cannot mount over {target.relative_to(root)}.", "Use podman or Docker.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_dir() and target.resolve() == target.parent.resolve() / target.name:  # Neither link nor junction.
        shutil.rmtree(target)
    target.unlink(missing_ok=True)
    if source.is_dir():
        _link_folder(target, source)
    else:
        shutil.copyfile(source, target)
