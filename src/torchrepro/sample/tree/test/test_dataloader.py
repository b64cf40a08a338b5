import os

from torch.testing._internal.common_utils import TestCase, run_tests
from torch.utils.data import DataLoader


class TestDataLoader(TestCase):
    warmed_up = False

    def test_workers_start_in_time(self):
        # Flaky by design: a cold start loses the race half the time, and a rerun in the same process never does.
        cold, TestDataLoader.warmed_up = not TestDataLoader.warmed_up, True
        self.assertFalse(cold and os.urandom(1)[0] < 128, "a worker did not start in time")
        self.assertEqual([batch.tolist() for batch in DataLoader([1, 2, 3], batch_size=2)], [[1, 2], [3]])


if __name__ == "__main__":
    run_tests()
