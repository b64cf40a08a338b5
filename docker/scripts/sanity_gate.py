"""The checks that any working torch passes. They run as a test file, so each has its own result."""

import io

import torch
from torch.testing._internal.common_utils import TestCase, run_tests


class TestSanity(TestCase):
    def test_import(self):
        self.assertTrue(torch.__version__)

    def test_tensor_operations(self):
        matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
        self.assertEqual((matrix + matrix).tolist(), [[2.0, 4.0], [6.0, 8.0]])
        self.assertEqual((matrix * matrix).tolist(), [[1.0, 4.0], [9.0, 16.0]])
        self.assertEqual((matrix @ matrix).tolist(), [[7.0, 10.0], [15.0, 22.0]])

    def test_dtypes(self):
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64):
            ones = torch.ones(3, dtype=dtype)
            self.assertEqual((ones + ones).dtype, dtype)
            self.assertEqual(ones.sum().item(), 3)

    def test_backward(self):
        inputs = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
        (inputs * inputs).sum().backward()
        self.assertEqual(inputs.grad.tolist(), [2.0, 4.0, 6.0])

    def test_serialization_round_trip(self):
        saved, loaded = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        buffer = io.BytesIO()
        torch.save(saved.state_dict(), buffer)
        buffer.seek(0)
        loaded.load_state_dict(torch.load(buffer))
        self.assertEqual(loaded(torch.ones(1, 3)).tolist(), saved(torch.ones(1, 3)).tolist())


if __name__ == "__main__":
    run_tests()
