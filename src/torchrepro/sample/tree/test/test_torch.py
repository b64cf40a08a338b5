import io
import unittest

import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, run_tests


class TestTorch(TestCase):
    def test_add(self):
        self.assertEqual(torch.tensor([1.0, 2.0]) + torch.ones(2), torch.tensor([2.0, 3.0]))

    def test_add_rejects_other_shapes(self):
        with self.assertRaises(RuntimeError):
            torch.ones(2) + torch.ones(3)

    @unittest.expectedFailure
    def test_broadcasting(self):
        self.assertEqual(torch.ones(2, 2) * torch.ones(2), torch.ones(2, 2))

    def test_dtype_inference(self):
        self.assertEqual(torch.tensor([1, 2]).dtype, torch.int64)

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_move_to_gpu(self):
        self.assertEqual(torch.ones(1).to("cuda").device, "cuda")

    def test_save_and_load(self):
        stream = io.BytesIO()
        torch.save(torch.ones(2), stream)
        stream.seek(0)
        self.assertEqual(torch.load(stream), torch.ones(2))


class TestTorchDeviceType(TestCase):
    def test_add_zeros(self, device):
        values = torch.tensor([1.5, -2.0], device=device)
        self.assertEqual(values + torch.zeros(2, device=device), values)

    def test_transpose(self, device):
        self.assertEqual(torch.tensor([[1, 2]], device=device).t().tolist(), [[1], [2]])


instantiate_device_type_tests(TestTorchDeviceType, globals())


if __name__ == "__main__":
    run_tests()
