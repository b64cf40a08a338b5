"""Turn a list of test files into steps. Nothing here has a side effect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from torchrepro.core.config import SCRIPTS, Category, Config
from torchrepro.core.plan import CHECKOUT, REPORTS, Mount, Needs, Plan, Step
from torchrepro.core.request import Request
from torchrepro.core.testid import file_id
from torchrepro.upstream import runtest

SANITY_GATE = "test_torchrepro_sanity"
_COUNT_GPUS = ("python", "-c", 'import torch; print("GPUs:", torch.cuda.device_count())')
_GPU_COUNT_TIMEOUT = 600
_TIMES, _DISABLED, _GATE = "test-times.json", "disabled-tests.json", "sanity_gate.py"


def gpu_count_step(like: Step) -> Step:
    needs = replace(like.needs, timeout=_GPU_COUNT_TIMEOUT, mounts=())
    return Step(name="count GPUs", kind="gpu-count", image=like.image, argv=_COUNT_GPUS, env=like.env, needs=needs)


@dataclass(frozen=True)
class Planner:
    config: Config
    category: Category
    request: Request
    image: str
    image_env: dict[str, str] = field(default_factory=dict)
    disabled_tests: bytes | None = None

    @property
    def needs(self) -> Needs:
        limits, category = self.config.platform.limits, self.category
        return Needs(
            timeout=self.request.timeout or category.timeout,
            min_gpus=category.min_gpus,
            max_gpus=category.max_gpus,
            shm=limits.shm,
            pids=limits.pids,
            memory=self.request.memory or limits.memory,
            swap=limits.swap,
        )

    @property
    def env(self) -> dict[str, str]:
        return {**self.image_env, **self.config.suite.env, **self.config.platform.env, **self.category.env}

    def _step(
        self, test: str, keyword: str | None, must_execute: bool, *mounts: Mount, part: tuple[int, int] | None = None
    ) -> Step:
        env = self.env
        mounts = (Mount("reports", REPORTS, writable=True), *mounts)
        if self.disabled_tests is not None:
            env["DISABLED_TESTS_FILE"] = runtest.DISABLED_TESTS
            mounts += (Mount("input", runtest.DISABLED_TESTS, file=_DISABLED),)
        return Step(
            name=f"{test} ({part[0]}/{part[1]})" if part else test,
            kind="tests",
            image=self.image,
            argv=runtest.command(test, keyword, part),
            env=env,
            workdir=CHECKOUT,
            needs=replace(self.needs, mounts=mounts),
            test=test,
            must_execute=must_execute,
        )

    def _is_critical(self, test: str) -> bool:
        return test in self.category.critical and test not in self.config.platform.may_run_nothing

    def _plan(self, steps: list[Step], inputs: dict[str, bytes], absent: Sequence[str] = ()) -> Plan:
        if self.disabled_tests is not None:
            inputs[_DISABLED] = self.disabled_tests
        if steps and self.category.max_gpus:
            # A GPU that is missing, or that drops out on the way, turns tests into skips rather than failures.
            count = replace(gpu_count_step(steps[0]), env=self.env)
            steps = [replace(count, name="count GPUs before"), *steps, replace(count, name="count GPUs after")]
        return Plan(tuple(steps), inputs, tuple(absent))

    def tests(
        self,
        tests: Sequence[str],
        unknown: Sequence[str],
        durations: Mapping[str, float],
        keywords: Mapping[str, str] | None = None,
    ) -> Plan:
        asked = self.request.keyword
        steps, split = [], {}
        for test in tests:
            own = keywords.get(test) if keywords else None
            keyword = f"({asked}) and ({own})" if asked and own else asked or own
            must_execute = self._is_critical(test) and not keyword
            seconds = 0 if keyword else round(durations.get(test, 0))
            parts = runtest.parts_needed(seconds, self.needs.timeout)
            if parts == 1:
                steps.append(self._step(test, keyword, must_execute))
                continue
            split[test] = seconds
            times = Mount("input", runtest.TEST_TIMES, file=_TIMES)
            steps += [self._step(test, None, must_execute, times, part=(n + 1, parts)) for n in range(parts)]
        inputs = {_TIMES: runtest.times_file(split)} if split else {}
        return self._plan(steps, inputs, [test for test in unknown if self._is_critical(test) and not asked])

    def sanity_gate(self) -> Plan:
        gate = self.config.suite.sanity_gate
        checks = Mount("input", f"{CHECKOUT}/{file_id(SANITY_GATE)}", file=_GATE)
        steps = [self._step(SANITY_GATE, None, True, checks), self._step(gate.smoke_file, gate.smoke_filter, True)]
        return self._plan(steps, {_GATE: (SCRIPTS / _GATE).read_bytes()})
