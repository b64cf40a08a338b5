import torch
from torch.nn import functional
from torch.testing._internal.common_utils import TestCase, run_tests


class TestNN(TestCase):
    def test_linear(self):
        layer = torch.nn.Linear(2, 1)
        layer.load_state_dict({"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.ones(1, 1)})
        self.assertEqual(layer(torch.ones(2, 2)), torch.tensor([[6.0], [6.0]]))

    def test_relu(self):
        self.assertEqual(torch.nn.ReLU()(torch.tensor([-1.0, 2.0])), torch.tensor([0.0, 2.0]))

    def test_softmax(self):
        self.assertEqual(functional.softmax(torch.ones(4)), torch.full((4,), 0.25))

    def test_softmax_large_logits(self):
        self.assertEqual(functional.softmax(torch.tensor([1000.0, 1000.0])), torch.tensor([0.5, 0.5]))

    def test_state_dict(self):
        self.assertEqual(sorted(torch.nn.Linear(2, 2).state_dict()), ["bias", "weight"])


if __name__ == "__main__":
    run_tests()
