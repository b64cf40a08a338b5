"""Finding a named test in a commit's source, with no run."""

from types import SimpleNamespace

import pytest

from lab import Upstream
from torchrepro.model.testnames import parse_pasted_test
from torchrepro.upstream.mirror import Mirror
from torchrepro.upstream.testsearch import find_test
from torchrepro.upstream.testsource import SourceTree
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home

OPS = """
class TestOps(TestCase):
    @ops(op_db)
    def test_out(self, device, dtype, op): pass
    @dtypes(torch.float32)
    def test_out_warning(self, device, dtype): pass
    def test_view(self, device): pass
class Mixin:
    def test_inherited(self): pass
if True:
    class TestPlain(Mixin, TestCase):
        def test_removed(self): pass
        def test_removed_not(self): pass
        def test_twice(self): pass
instantiate_device_type_tests(TestOps, globals())
run_tests()
"""
FILES = {
    "test/test_ops.py": OPS,
    "test/test_jit.py": "from jit.test_list import TestList\nrun_tests()\n",
    "test/jit/test_list.py": "class TestList(TestCase):\n    def test_twice(self): pass\n",
    "test/test_nn.py": "class TestNN(TestCase): pass\nsetattr(TestNN, name, test)\nrun_tests()\n",
    "test/test_broken.py": "class TestList(:\nrun_tests()\n",
}


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    upstream, home = Upstream(tmp_path_factory.mktemp("upstream")), tmp_path_factory.mktemp("home")
    upstream.git("init", "--quiet", "--initial-branch=main")
    good = upstream.commit(FILES)
    bad = upstream.commit({"test/test_ops.py": ("def test_removed(self): pass", "")})
    mirror = Mirror(str(upstream.path), Home(home, home), SimpleNamespace(say=print))
    trees = [SourceTree(mirror, mirror.resolve(sha)) for sha in (bad, good)]
    return lambda text, devices=("cpu",): find_test(parse_pasted_test(text), trees, lambda: devices)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("test_out_add_cuda_float32 (__main__.TestOpsCUDA)", "test_ops.py::TestOpsCUDA::test_out_add_cuda_float32"),
        ("test_out_warning_cuda_float32", "test_ops.py::TestOpsCUDA::test_out_warning_cuda_float32"),
        ("TestOps.test_view", "test_ops.py::TestOpsCPU::test_view_cpu"),
        ("python test/test_ops.py TestOps.test_view", "test_ops.py::TestOpsCPU::test_view_cpu"),
        ("test/test_ops.py::TestPlain::test_twice", "test_ops.py::TestPlain::test_twice"),
        ("pytest test/test_ops.py -k view", "test_ops.py::TestOpsCPU::test_view_cpu"),
        ("TestPlain.test_inherited", "test_ops.py::TestPlain::test_inherited"),
        ("test_removed", "test_ops.py::TestPlain::test_removed"),
        ("-k test_removed", "test_ops.py::TestPlain::test_removed"),
        ("TestList.test_twice", "test_jit.py::TestList::test_twice"),
        ("python test/jit/test_list.py TestList.test_twice", "test_jit.py::TestList::test_twice"),
        ("TestNN.test_Conv2d", "test_nn.py::TestNN::test_Conv2d"),
        ("test_nn", "test_nn.py"),
        ("test/test_gone.py::A::test_b", "test_gone.py::A::test_b"),
    ],
)
def test_the_file_and_the_id_come_from_the_source(find, text, expected):
    assert find(text) == f"test/{expected}"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("test_twice", r"several tests at .*\n.*test_jit.py::TestList::test_twice\n.*test_ops.py::TestPlain"),
        ("test_view", r"several tests at .*\n.*test_view_cpu\n.*test_view_cuda"),
        ("TestOpsCPU.test_out_warning", r"test_out_warning_cpu_\*\n.*decorators"),
        ("test/test_ops.py::TestPlain", r"several tests at .*\n.*test_inherited"),
        ("TestPlain.test_twice_over", "names no test"),
        ("python test/test_gone.py -k test_twice", "names no test"),
    ],
)
def test_several_are_listed_and_none_is_refused(find, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        find(text, ("cpu", "cuda"))
