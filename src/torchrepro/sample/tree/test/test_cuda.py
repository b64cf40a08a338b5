import unittest

import torch
from torch.testing._internal.common_utils import TestCase, run_tests


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TestCuda(TestCase):
    def test_device_count(self):
        self.assertGreater(torch.cuda.device_count(), 0)

    def test_results_stay_on_the_device(self):
        values = torch.ones(2, device="cuda")
        self.assertEqual((values + values).device, "cuda")


if __name__ == "__main__":
    run_tests()
