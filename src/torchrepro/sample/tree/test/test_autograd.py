import torch
from torch.testing._internal.common_utils import TestCase, run_tests


class TestAutograd(TestCase):
    def test_backward_needs_requires_grad(self):
        with self.assertRaises(RuntimeError):
            torch.ones(2).sum().backward()

    def test_grad_accumulates(self):
        inputs = torch.ones(2, requires_grad=True)
        inputs.sum().backward()
        inputs.sum().backward()
        self.assertEqual(inputs.grad, torch.tensor([2.0, 2.0]))

    def test_matmul_backward(self):
        left = torch.ones(1, 2, requires_grad=True)
        (left @ torch.tensor([[2.0], [3.0]])).sum().backward()
        self.assertEqual(left.grad, torch.tensor([[2.0, 3.0]]))

    def test_mul_backward(self):
        inputs = torch.tensor([2.0, 5.0], requires_grad=True)
        (inputs * inputs).sum().backward()
        self.assertEqual(inputs.grad, torch.tensor([4.0, 10.0]))


if __name__ == "__main__":
    run_tests()
