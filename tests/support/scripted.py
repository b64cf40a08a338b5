"""A machine on which building a commit or running a probe takes milliseconds, for tests of verdicts and wording.

The git history, the command line, the records and the reading of results are real. Only the host engine is a stand-in.
Its images are dicts of files, and its steps run in this process:

- A compile notes the values of the commit's native knobs, and fails if the commit has the file `BROKEN`.
- A published wheel is taken to hold its commit's knobs, and is not downloaded.
- A test file or `python -c` gets a `torch` that has nothing but the knobs of knobs.py.
- A check's time or memory is the last number that it printed.

So the tests must come from `knob_file`. What needs a process of its own, such as a crash, a timeout, forks, a script or
a package, needs the fixture `host`.
"""

import builtins
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import time
import traceback
import unittest
from collections import Counter
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from xml.etree import ElementTree

from packaging.tags import sys_tags

from knobs import BROKEN
from lab import TORCHREPRO, Done, Machine
from torchrepro.cli.main import main
from torchrepro.engine.base import Image
from torchrepro.engine.host import HostEngine
from torchrepro.images.compile import Compiler

_RETRIES = 2  # run_test.py tries a failed case again, each time in a new process.
_NATIVE_KNOB = re.compile(r"int knob_(\w+)\(\) \{ return (\d+); \}")


@dataclass(frozen=True)
class Contents:
    """What an image holds."""

    commit: str = ""
    files: dict = field(default_factory=dict)  # Text, by path in the checkout.
    native: dict = field(default_factory=dict)  # The value of each knob that was compiled.


@dataclass
class Store:
    """What outlasts a command."""

    upstream: Path
    images: dict = field(default_factory=dict)  # By id or tag.
    contents: dict = field(default_factory=dict)  # By an image's id, or the name of a step that becomes an image.
    made: Counter = field(default_factory=Counter)
    checked_out: Contents = field(default_factory=Contents)
    compile_seconds: float = 0  # What each compile seems to take. The clock jumps, and nobody waits.
    clock_offset: float = 0

    def add(self, contents, labels):
        """Make an image. Its id follows from its commit, and from how many of that commit came before it."""
        self.made[contents.commit] += 1
        name = hashlib.sha256(f"{contents.commit} {self.made[contents.commit]}".encode()).hexdigest()
        self.images[name], self.contents[name] = Image(name, dict(labels)), contents
        return self.images[name]

    def check_out(self, compiler, sha, submodules=True):
        compiler.out.mkdir(parents=True, exist_ok=True)
        packed = subprocess.check_output(["git", "archive", sha], cwd=self.upstream)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            files = {one.name: archive.extractfile(one).read().decode() for one in archive if one.isfile()}
        self._hold(sha, files)

    def commit_edits(self, folder, edits, moved=()):
        files = {**self.checked_out.files, **{path: new and new.decode() for path, new in edits.items()}}
        sha = hashlib.sha1(repr((self.checked_out.commit, edits)).encode()).hexdigest()
        self._hold(sha, {path: text or "" for path, text in files.items() if text is not None})
        return sha

    def _hold(self, sha, files):
        sources = "".join(text for path, text in files.items() if path.endswith(".cpp"))
        self.checked_out = Contents(sha, files, {name: int(value) for name, value in _NATIVE_KNOB.findall(sources)})


@dataclass
class ScriptedMachine(Machine):
    def __post_init__(self):
        super().__post_init__()
        self.store = Store(self.upstream)

    def call(self, *argv, code=0, cwd=None):
        assert argv[: len(TORCHREPRO)] == TORCHREPRO, "A scripted machine runs only torchrepro itself."
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with ExitStack() as stack:
            for patch in (
                mock.patch("torchrepro.engine.host.HostEngine", partial(ScriptedEngine, self.store)),
                mock.patch.object(Compiler, "check_out", lambda *args, **more: self.store.check_out(*args, **more)),
                mock.patch("torchrepro.images.compile.commit_edits", self.store.commit_edits),
                mock.patch("time.monotonic", lambda now=time.monotonic: now() + self.store.clock_offset),
                mock.patch.dict(os.environ, self.env, clear=True),
                chdir(cwd or self.path),
                redirect_stdout(out),
                redirect_stderr(err),
            ):
                stack.enter_context(patch)
            exit_code = main([str(word) for word in argv[len(TORCHREPRO) :]])
        done = Done(exit_code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
        assert "This is a bug in torchrepro" not in done.stderr, done.stderr
        assert code in (None, done.code), done.output[-6000:]
        return done


class ScriptedEngine(HostEngine):
    def __init__(self, store, *arguments, **more):
        super().__init__(*arguments, **more)
        self.store = store

    def find(self, ref):
        image = self.store.images.get(ref)
        return image and self.store.images.get(image.id)

    def tag(self, image, ref):
        self.store.images[ref] = image

    def remove_image(self, ref):
        self.store.images.pop(ref, None)

    def remove_owned(self, owner):
        pass

    def snapshot(self, placement, labels, size):
        return self.store.add(self.store.contents.pop(placement.name), labels)

    def build_toolchain(self, recipe, watch):
        _write_log(watch, "")
        self.tag(self.store.add(Contents(), {}), recipe.ref)
        return 0

    def run(self, step, placement, watch):
        image, output = self.store.contents[self.find(step.image).id], io.StringIO()
        with mock.patch.dict(os.environ, {**step.env, **placement.given_secrets}), redirect_stdout(output):
            if step.kind == "tests":
                code = _run_tests(image, step, placement.volumes["reports"])
            elif step.kind == "command":
                code = _run_command(image, step.argv)
                figures = dict.fromkeys(("time", "memory"), _last_number())
                (placement.volumes["reports"] / "torchrepro-measured.json").write_text(json.dumps(figures))
            else:  # One of docker/scripts.
                script = next(Path(word).stem for word in step.argv if word.endswith(".py"))
                code = getattr(self, f"_{script}")(image, placement) or 0
        _write_log(watch, output.getvalue())
        return code

    def _compile(self, image, placement):
        self.store.clock_offset += self.store.compile_seconds
        if BROKEN in self.store.checked_out.files:
            print(f"{BROKEN}:1:1: error: expected unqualified-id")
            return 1
        (placement.volumes["out"] / "torch.whl").touch()
        return 0

    def _install(self, image, placement):
        self.store.contents[placement.name] = self.store.checked_out
        (placement.volumes["out"] / "packages.json").write_text("{}")

    def _wheel_tags(self, image, placement):
        print(json.dumps([str(tag) for tag in sys_tags()]))

    def _verify(self, image, placement):
        pass

    def _overlay(self, image, placement):
        folder = placement.volumes["source"]
        deleted = json.loads((folder / "deleted.json").read_text())
        files = {path: text for path, text in image.files.items() if path not in deleted}
        for path in filter(Path.is_file, (folder / "files").rglob("*")):
            files[path.relative_to(folder / "files").as_posix()] = path.read_text()
        self.store.contents[placement.name] = Contents(image.commit, files, image.native)

    def _describe(self, image, placement):
        tests = [path[len("test/") : -len(".py")] for path in image.files if re.match(r"test/(.*/)?test_.*py$", path)]
        version = f"2.14.0a0+git{image.commit[:7]}"
        torch = {"version": version, "commit": image.commit}
        print(json.dumps({"tests": tests, "torch": torch, "env": {}, "packages": {"pip:torch": version}}))


def _write_log(watch, text):
    for log in filter(None, (watch.log, watch.unmasked)):
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(text)


def _last_number():
    """Read it from what the running step has printed so far."""
    return float([0, *re.findall(r"\d+", sys.stdout.getvalue())][-1])


def _execute(image, source):
    """Run Python with the image's torch, and return its globals."""
    assert not re.search(r"os\.(kill|abort|_exit)", source), "That would end pytest. Use the fixture `host`."

    def python(name):
        knob = image.files.get(f"torch/knob_{name}.py")
        return _execute(image, knob)["value"]() if knob else 0

    # One object stands for torch and for all of its modules.
    torch = SimpleNamespace(python=python, native=lambda name: image.native.get(name, 0))
    torch.knobs, torch.TestCase, torch.run_tests = torch, unittest.TestCase, None

    def import_(name, *arguments):
        return torch if name.partition(".")[0] == "torch" else builtins.__import__(name, *arguments)

    names = {"__name__": "scripted", "__builtins__": {**vars(builtins), "__import__": import_}}
    exec(source, names)
    return names


def _print_exception(error):
    print("Traceback (most recent call last):", *traceback.format_exception_only(error), sep="\n", end="")


def _run_command(image, argv):
    """Run `python -c CODE`, which may be wrapped in the script that measures it."""
    assert argv[-3:-1] == ("python", "-c"), "Any other command needs the fixture `host`."
    try:
        _execute(image, argv[-1])
    except SystemExit as stop:
        return int(stop.code or 0)
    except Exception as error:
        _print_exception(error)
        return 1
    return 0


def _run_tests(image, step, reports):
    """Run one case, or a whole file as run_test.py does, with the exit codes of the real ones."""
    alone = next((word.partition("::")[2] for word in step.argv if word.startswith("--pytest-single-test=")), None)
    if step.file not in image.files:
        print("can't open file" if alone else "run_test.py: error: argument -i/--include: invalid choice")
        return 2
    try:
        failed = _run_process(image, step.file, reports, alone)
    except LookupError:
        print(f"ERROR: not found: {alone}")
        return 4
    except ImportError as error:
        _print_exception(error)
        return 1
    for _ in range(0 if alone else _RETRIES):
        failed = [case for case in failed if _run_process(image, step.file, reports, case)]
    return 1 if failed else 0


def _run_process(image, file, reports, only=None):
    """Import a test file afresh, run its cases and write their JUnit XML. Returns the cases that failed."""
    classes = [one for one in _execute(image, image.files[file]).values() if isinstance(one, type)]
    cases = {
        f"{cls.__name__}::{name}": cls(name)
        for cls in classes
        if issubclass(cls, unittest.TestCase)
        for name in unittest.defaultTestLoader.getTestCaseNames(cls)
    }
    suite, failed = ElementTree.Element("testsuite", timestamp=str(time.time_ns())), []
    for name in [only] if only else cases:
        result, (owner, _, function) = _Result(), name.partition("::")
        cases[name].run(result)
        element = ElementTree.SubElement(suite, "testcase", classname=owner, name=function, file=file)
        element.set("time", str(_last_number()))
        if result.message:
            ElementTree.SubElement(element, "failure", message=result.message)
            failed.append(name)
        elif result.expectedFailures:
            ElementTree.SubElement(element, "skipped", type="pytest.xfail")
        elif result.skipped:
            ElementTree.SubElement(element, "skipped")
    ElementTree.ElementTree(suite).write(reports / f"{suite.get('timestamp')}.xml")
    return failed


class _Result(unittest.TestResult):
    message = ""

    def addError(self, test, err):
        self.message = "".join(traceback.format_exception_only(err[1])).strip()

    addFailure = addError

    def addUnexpectedSuccess(self, test):
        self.message = "Failed: Unexpected success"
