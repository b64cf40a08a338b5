import os
import unittest
from pathlib import Path

import torch
from torch import distributed
from torch.testing._internal.common_utils import TestCase, run_tests

if missing := [name for name in ("BACKEND", "WORLD_SIZE", "TEMP_DIR") if name not in os.environ]:
    raise RuntimeError(f"Set {', '.join(missing)}, or start this file through run_test.py")

WORLD_SIZE = int(os.environ["WORLD_SIZE"])


class TestDistBackendWithSpawn(TestCase):
    def test_all_reduce_sum(self):
        self.assertEqual(distributed.all_reduce([torch.ones(1)] * WORLD_SIZE)[0].item(), WORLD_SIZE)

    def test_barrier_folder(self):
        self.assertTrue(Path(os.environ["TEMP_DIR"]).is_dir())

    @unittest.skipUnless(os.environ["BACKEND"] == "nccl", "needs the nccl backend")
    def test_broadcast_cuda(self):
        tensors = [torch.ones(1, device="cuda")] * WORLD_SIZE
        self.assertEqual(distributed.broadcast(tensors, source=0)[-1].device, "cuda")


if __name__ == "__main__":
    run_tests()
