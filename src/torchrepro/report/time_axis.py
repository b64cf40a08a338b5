"""Lay out a job's steps and its hosts' utilisation on one time axis. Positions are percentages of that axis."""

from dataclasses import dataclass

from torchrepro.model.record import StepRecord
from torchrepro.model.run import Run
from torchrepro.model.usage import Usage, read_usage
from torchrepro.report.model import log_tail
from torchrepro.util.units import show_size

_MAX_LOGS = 50
_MAX_HOSTS = 16
_FIGURES = {
    "cpu": "CPU",
    "memory": "Memory",
    "disk": "Disk space",
    "io_wait": "Waiting for disk",
    "gpu": "Busiest GPU",
    "gpu_memory": "Fullest GPU's memory",
}


@dataclass(frozen=True)
class Bar:
    """A step on the axis, with the end of its log if it did not pass."""

    step: StepRecord
    left: float
    width: float
    log: str


@dataclass(frozen=True)
class Plot:
    """One figure of one host over time, such as its CPU load."""

    label: str
    outline: str  # An SVG path.
    peak: float


class TimeAxis:
    """The bars and plots of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._hosts = read_usage(run.path)
        steps = enumerate(run.record.steps)
        self._spans = {index: (step.started.timestamp(), step.duration) for index, step in steps if step.started}
        self._first = min((start for start, _ in self._spans.values()), default=0)
        ends = [start + duration for start, duration in self._spans.values()]
        # A killed run's last step has no duration, and what led up to the kill is what one wants to see.
        ends += [sample.end for host in self._hosts for sample in host.samples[-1:] if self._spans]
        self.seconds = max([0.001, *(end - self._first for end in ends)])
        self.hosts_left_out = max(0, len(self._hosts) - _MAX_HOSTS)

    def _position(self, moment: float) -> float:
        return round(min(max(100 * (moment - self._first) / self.seconds, 0), 100), 2)

    def bars(self) -> list[Bar]:
        steps = self._run.record.steps
        logged = [index for index, step in enumerate(steps) if step.outcome != "passed"][:_MAX_LOGS]
        bars = []
        for index, step in enumerate(steps):
            start, duration = self._spans.get(index, (self._first, 0))
            width = max(100 * duration / self.seconds, 0.5) if index in self._spans else 0
            log = log_tail(self._run, index) if index in logged else ""
            bars.append(Bar(step, min(self._position(start), 99.5), round(width, 2), log))
        return bars

    def plots(self) -> list[Plot]:
        hosts = self._hosts[:_MAX_HOSTS] if self._spans else []
        plots = [self._plot(host, name) for host in hosts for name in _FIGURES]
        return [plot for plot in plots if plot]

    def _plot(self, host: Usage, name: str) -> Plot | None:
        samples = [sample for sample in host.samples if name in sample.percent]
        if not samples:
            return None
        outline = "".join(
            f"M{self._position(s.start):g} 100v-{s.percent[name]:g}H{self._position(s.end):g}V100z" for s in samples
        )
        label = f"Shard {host.shard}: {_FIGURES[name]}" if host.shard else _FIGURES[name]
        if size := {"memory": host.memory, "disk": host.disk}.get(name):
            label += f" of {show_size(size)}"
        return Plot(label, outline, max(sample.percent[name] for sample in samples))
