"""Say how many probes this host can run at once. Each needs an idle core, memory, and GPUs of its own."""

import time
from dataclasses import dataclass, field
from math import inf

from torchrepro.engine import facts
from torchrepro.engine.gpus import Allocation, Inventory
from torchrepro.model.fields import GpuLimit
from torchrepro.model.plan import Needs
from torchrepro.runner import parallel
from torchrepro.runner.recorder import Recorder
from torchrepro.workspace.gpus import host_gpus

_MOST = 4  # A search gains little from more, and the GPUs are kept from others until it ends.
_MEMORY = 4 * 2**30  # For a probe with no limit. One that is killed beside another is made again alone.
_LOOK_AGAIN = 60  # Seconds.


@dataclass
class Lanes:
    """The lanes of one record. A lane is the GPU slot that a probe runs in, which is empty if it needs no GPU."""

    recorder: Recorder
    _slots: dict[GpuLimit, list[Allocation]] = field(default_factory=dict)
    _idle: int = 1
    _looked_at: float = -inf

    def free(self, needs: Needs) -> list[Allocation]:
        """List the lanes for probes with these needs, and claim their GPUs. There is at least one."""
        count = self._count(needs)
        if not needs.max_gpus:
            return [Allocation()] * count
        # Asking for more later would give up the GPUs that are held, and wait behind other runs.
        wanted = self._slots.get(needs.max_gpus) or _alike_slots(needs, host_gpus(self.recorder.context), count)
        claimed = self.recorder.claim(wanted)
        self._slots[needs.max_gpus] = [slot for slot in wanted if slot in claimed]
        return self._slots[needs.max_gpus][:count]

    def _count(self, needs: Needs) -> int:
        if not self.recorder.record.host.isolated:
            return 1
        if asked := self.recorder.context.options.parallel:
            return asked
        if time.monotonic() - self._looked_at > _LOOK_AGAIN:
            self._idle, self._looked_at = facts.idle_cpus(_MOST), time.monotonic()
        return max(1, min(self._idle, facts.free_memory() // (needs.memory or _MEMORY)))


def _alike_slots(needs: Needs, gpus: Inventory, count: int) -> list[Allocation]:
    """List the slots with the same models as the first, since another model may give another result."""
    slots = parallel.slots(needs, gpus, count)
    return [slot for slot in slots if [gpu.model for gpu in slot.gpus] == [gpu.model for gpu in slots[0].gpus]]
