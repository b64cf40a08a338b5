import torch
from torch._inductor import compile
from torch.testing._internal.common_utils import TestCase, run_tests


class CpuTests(TestCase):
    def test_matches_eager(self):
        inputs = torch.tensor([-1.0, 2.0])
        self.assertEqual(compile(lambda x: (x * x).relu())(inputs), (inputs * inputs).relu())

    def test_recompiles_for_a_new_shape(self):
        compiled = compile(lambda x: x + x)
        for size in (2, 2, 3):
            compiled(torch.ones(size))
        self.assertEqual(len(compiled.graphs), 2)


if __name__ == "__main__":
    run_tests()
