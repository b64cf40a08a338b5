import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, run_tests


class TestDispatch(TestCase):
    def test_every_operator_has_a_kernel(self):
        for kernel in torch._C._kernels.values():
            self.assertTrue(hasattr(torch._C._library, kernel), kernel)


class TestCommon(TestCase):
    def test_out_add(self, device):
        self.assertEqual((torch.ones(2, device=device) + torch.ones(2, device=device)).tolist(), [2.0, 2.0])

    def test_out_mm(self, device):
        self.assertEqual((torch.ones(1, 3, device=device) @ torch.ones(3, 2, device=device)).tolist(), [[3.0, 3.0]])

    def test_out_mul(self, device):
        values = torch.tensor([2, -3], device=device)
        self.assertEqual((values * values).tolist(), [4, 9])

    def test_out_neg(self, device):
        self.assertEqual((-torch.tensor([2, -3], device=device)).tolist(), [-2, 3])

    def test_out_relu(self, device):
        self.assertEqual(torch.tensor([2, -3], device=device).relu().tolist(), [2, 0])

    def test_out_sum(self, device):
        self.assertEqual(torch.ones(2, 3, device=device).sum().item(), 6.0)


instantiate_device_type_tests(TestCommon, globals())


if __name__ == "__main__":
    run_tests()
