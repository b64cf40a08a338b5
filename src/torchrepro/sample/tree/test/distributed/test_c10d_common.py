import torch
from torch import distributed
from torch.testing._internal.common_utils import TestCase, run_tests


class CommTest(TestCase):
    def test_all_reduce(self):
        self.assertEqual(distributed.all_reduce([torch.ones(2), torch.ones(2)])[1], torch.full((2,), 2.0))

    def test_broadcast(self):
        self.assertEqual(distributed.broadcast([torch.zeros(2), torch.ones(2)], source=1)[0], torch.ones(2))


if __name__ == "__main__":
    run_tests()
