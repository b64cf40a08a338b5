"""Choose the tests that ride along with a probe: each runs in a fork of its import, which is most of what it costs.

Tests of one file often have one culprit, so their searches go to the same places, and find the runs already made.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torchrepro.bisect.commits.places import End
from torchrepro.model.testid import file_of
from torchrepro.probe.trials import Target


@dataclass(frozen=True)
class _Asked:
    target: Target
    bad: End
    inputs: dict[str, bytes]
    is_open: Callable[[], bool]

    @property
    def setting(self) -> tuple[object, ...]:
        """All that decides what happens before the test itself starts."""
        return self.target.step, self.target.variant, self.bad.sha, self.bad.ref, self.inputs


@dataclass
class Riders:
    """The tests that one command searches."""

    _by_file: dict[str, list[_Asked]] = field(default_factory=dict)

    def add(self, target: Target, bad: End, inputs: dict[str, bytes], is_open: Callable[[], bool]) -> None:
        """Let a test ride for as long as it `is_open`. `inputs` are the files that its step mounts."""
        if target.can_run_alone:
            self._by_file.setdefault(file_of(target.id), []).append(_Asked(target, bad, inputs, is_open))

    def of(self, target: Target, bad: End) -> Iterator[Target]:
        """Yield the open tests that can share this one's import, those that are searched next first."""
        tests = self._by_file.get(file_of(target.id), [])
        at = next((at for at, test in enumerate(tests) if test.target == target and test.bad.sha == bad.sha), None)
        if at is not None:
            for other in (*tests[at + 1 :], *tests[:at]):
                if other.is_open() and other.target.id != target.id and other.setting == tests[at].setting:
                    yield other.target
