"""Batching."""

from torch._tensor import tensor


class DataLoader:
    def __init__(self, dataset, batch_size=1):
        self.dataset = dataset
        self.batch_size = batch_size

    def __iter__(self):
        for start in range(0, len(self.dataset), self.batch_size):
            yield tensor(self.dataset[start : start + self.batch_size])
