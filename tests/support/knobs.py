"""Short histories to bisect. Each test of test/test_knobs.py fails when a commit turns its knob, in Python or C++."""

import os
import shutil
from dataclasses import dataclass

from lab import Machine, Upstream, case_file

FILE = "test/test_knobs.py"
_READERS = """import importlib, importlib.util
from torch._C import _library

def python(name):
    module = f"torch.knob_{name}"
    return importlib.import_module(module).value() if importlib.util.find_spec(module) else 0

def native(name):
    return getattr(_library, f"knob_{name}", int)()
"""
_BODY = """
def check(self, name):
    self.assertEqual(python(name) + native(name), 0)
def test_a(self): self.check("a")
def test_b(self): self.check("b")
def test_c(self): self.check("c")
def test_d(self): self.check("d")
def test_both(self): self.assertFalse(python("both") and native("both"))
"""
# Every other run fails, which is as flaky as a coin and the same each time. Under the host engine only.
_COIN = """
def test_it(self):
    with open(os.environ["TOSSES"], "a") as tosses:
        tosses.write("x")
        self.assertFalse(tosses.tell() % 2)
"""
_ORDER = """
state = []
def test_a_pollutes(self): self.state += [1] * python("order")
def test_b_suffers(self): self.assertEqual(self.state, [])
"""
BROKEN = "aten/src/ATen/native/Broken.cpp"


def knob_file(body):
    return case_file(body, "os, unittest\nfrom torch.knobs import native, python")


def knob(name):
    return f"{FILE}::T::test_{name}"


def python(name, body="return 1"):
    return {f"torch/knob_{name}.py": body and f"import os, unittest\ndef value():\n    {body}\n"}


def native(name, value=1):
    return {f"aten/src/ATen/native/Knob_{name}.cpp": value and f'extern "C" int knob_{name}() {{ return {value}; }}\n'}


def before_build(line):
    return {".ci/pytorch/build.sh": ("python -B tools/build_libtorch.py", f"{line}\npython -B tools/build_libtorch.py")}


def _new_name():
    """Digits only. Random letters make words, which would sway a search's guesses from one run to the next."""
    return f"{int.from_bytes(os.urandom(4)):010}"


def other_python():
    return python(_new_name())


def other_native():
    return native(_new_name())


def write_upstream(sample, path):
    upstream = Upstream(shutil.copytree(sample.path, path))
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    upstream.git("branch", "--delete", "--force", "nightly")
    tests = {FILE: _BODY, "test/test_coin.py": _COIN, "test/test_order.py": _ORDER}
    upstream.commit({"torch/knobs.py": _READERS, **{name: knob_file(body) for name, body in tests.items()}})
    return upstream


@dataclass
class Bisector:
    """All histories start at one commit, so that its image is built once."""

    machine: Machine
    upstream: Upstream
    base: str
    engine: str

    def history(self, *changes):
        """The base, and a commit for each change."""
        self.upstream.git("reset", "--quiet", "--hard", self.base)
        self.upstream.git("clean", "-ffdq")
        return [self.base, *(self.upstream.commit(files) for files in changes)]

    def arguments(self, commits, *more):
        tests = [f"--test={word}" if str(word).startswith("test/") else word for word in more]
        return ["--engine", self.engine, "--good", commits[0], "--bad", commits[-1], *tests]

    def bisect(self, commits, *more, code=0):
        return self.machine.run("bisect", *self.arguments(commits, *more), "--json", code=code)

    def build(self, sha, *more):
        return self.machine.inspect("build", "--engine", self.engine, "--sha", sha, *more)["image"]


def answers(done, commits):
    """Each test's verdict, with its commits as positions in the history."""
    return [(result["verdict"], [commits.index(sha) for sha in result["commits"]]) for result in done.json["results"]]
