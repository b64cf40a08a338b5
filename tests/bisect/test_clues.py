"""The names in a commit make it likely to have broken a test that shares them."""

import re

import pytest

from knobs import answers, knob, knob_file, native, other_native, other_python, python
from torchrepro.bisect.clues import Clues


def test_a_rare_word_in_a_path_or_in_the_function_around_a_change_stands_out(scripted, probing):
    source = "def diagflat(x):\n    y = x\n    return y\n\n\ndef tensor(x):\n    y = x\n    return x\n"
    commits = scripted.history(
        {"torch/shape.py": source, "test/test_tensor.py": knob_file("def test_diagflat_cpu(self): pass")},
        {"torch/shape.py": ("return x", "return +x")},
        {"torch/shape.py": ("return y", "return -y")},
        python("dlpack", "return 'tensor on the cpu'"),
        other_python(),
    )

    def check(prober):
        clues = Clues(prober.commit_range)
        ties = clues.ties("test/test_tensor.py::T::test_diagflat_cpu")
        assert ties[2] > 3 * ties[1] > 0 == ties[4]
        assert ties[3] == ties[1]  # Both say "tensor", and "cpu" does not count.
        assert [tie > 0 for tie in clues.ties("test/test_dlpack.py::T::test_it")] == [False] * 3 + [True, False]

    probing(scripted, commits[1:], knob("a"), check)


@pytest.mark.parametrize(("culprit", "most_compiles"), [("diagflat", 3), ("other", 6)])
def test_a_native_commit_that_stands_out_is_undone_first_and_only_guides(scripted, culprit, most_compiles):
    file = {"test/test_shape.py": knob_file(f"def test_diagflat(self): self.assertFalse(native('{culprit}'))")}
    changes = [other_native() for _ in range(14)]
    changes[3], changes[9] = native("diagflat"), native("other")
    commits = scripted.history(file, *changes)[1:]
    done = scripted.bisect(commits, "test/test_shape.py::T::test_diagflat")
    assert answers(done, commits) == [("culprit", [4 if culprit == "diagflat" else 10])]
    assert re.search("Compiling (.*)", done.stderr)[1] == f"{commits[-1][:12]} with {commits[4][:12]} undone"
    assert done.json["compiles"] <= most_compiles
