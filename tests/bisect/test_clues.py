"""The names in a commit make it likely to have broken a test that shares them."""

from knobs import knob, knob_file, other_python, python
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
