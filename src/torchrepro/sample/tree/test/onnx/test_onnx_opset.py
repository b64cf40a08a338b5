import torch
from torch.testing._internal.common_utils import TestCase, run_tests


class TestONNXOpset(TestCase):
    def test_exported_operators_exist(self):
        self.assertLessEqual({"add", "mul", "relu"}, set(torch._C._kernels))


if __name__ == "__main__":
    run_tests()
