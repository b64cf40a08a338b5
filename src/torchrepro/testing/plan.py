"""Turn a list of test files into steps. Nothing here has a side effect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS, Config
from torchrepro.config.schema import Category, External
from torchrepro.model.plan import CHECKOUT, REPORTS, SUITE, Mount, Needs, Plan, Step
from torchrepro.model.testid import file_id
from torchrepro.model.variables import plain_variables
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.results import pytest_events
from torchrepro.runner.gpu_gate import gpu_count_step
from torchrepro.upstream import runtest
from torchrepro.util.errors import UsageError

SANITY_GATE = "test_torchrepro_sanity"
_TIMES, _DISABLED, _GATE = "test-times.json", "disabled-tests.json", "sanity_gate.py"
_LOADED = "loaded.py"


@dataclass(frozen=True)
class Planner:
    """Makes the plan of one category on one image."""

    config: Config
    category: Category
    options: WorkspaceOptions  # Its --timeout, --memory and --env.
    image: str
    keyword: str | None = None
    image_env: dict[str, str] = field(default_factory=dict)
    disabled_tests: bytes | None = None
    layer: Mapping[str, str] = field(default_factory=dict)

    @property
    def needs(self) -> Needs:
        limits, category = self.config.platform.limits, self.category
        return Needs(
            timeout=self.options.timeout or category.timeout,
            min_gpus=category.min_gpus,
            max_gpus=category.max_gpus,
            shm=limits.shm,
            pids=limits.pids,
            memlock=limits.memlock,
            memory=self.options.memory or limits.memory,
            swap=limits.swap,
        )

    @property
    def env(self) -> dict[str, str]:
        configured = {**self.config.suite.env, **self.config.platform.env, **self.category.env}
        return {**self.image_env, **configured, **plain_variables(self.options.env)}

    def _step(
        self, test: str, keyword: str | None, must_execute: bool, *mounts: Mount, part: tuple[int, int] | None = None
    ) -> Step:
        env = self.env
        plugin = Mount("input", runtest.plugin_path(test), file=runtest.PLUGIN)
        mounts = (Mount("reports", REPORTS, writable=True), plugin, *mounts)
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
        """Finish a plan: add the files to pin, the check of libraries, and the GPU gate around the tests."""
        if any(mount.file == runtest.PLUGIN for step in steps for mount in step.needs.mounts):
            inputs[runtest.PLUGIN] = (SCRIPTS / runtest.PLUGIN).read_bytes()
        if self.disabled_tests is not None:
            inputs[_DISABLED] = self.disabled_tests
        if steps and (libraries := self.config.suite.libraries):
            inputs[_LOADED] = (SCRIPTS / _LOADED).read_bytes()
            script = Mount("input", f"/torchrepro/{_LOADED}", file=_LOADED)
            expected = (f"{name}={self.layer.get(f'libraries/{name}', 'SHA256')}" for name in libraries.names)
            argv = ("python", script.target, libraries.probe, *expected)
            like = gpu_count_step(steps[0], self.config.platform.gpu)
            needs = replace(like.needs, mounts=(script,))
            steps = [replace(like, name="check libraries", kind="libraries", argv=argv, needs=needs), *steps]
        if steps and self.category.max_gpus:
            # A GPU that is missing, or that drops out on the way, turns tests into skips rather than failures.
            count = replace(gpu_count_step(steps[0], self.config.platform.gpu), env=self.env)
            steps = [replace(count, name="count GPUs before"), *steps, replace(count, name="count GPUs after")]
        return Plan(tuple(steps), inputs, tuple(absent))

    def _external(self, external: External, paths: Sequence[str]) -> Plan:
        """Plan one pytest command for each path of an external suite."""
        category, keyword = self.category, self.keyword
        inputs = {pytest_events.DRIVER: (SCRIPTS / pytest_events.DRIVER).read_bytes()}
        driver = PurePosixPath(pytest_events.command("")[1])
        mounts = [
            Mount("reports", pytest_events.RESULTS, writable=True),
            Mount("input", str(driver), file=pytest_events.DRIVER),
            Mount("input", str(driver.with_name(runtest.PLUGIN)), file=runtest.PLUGIN),
            *([Mount("suite-cache", "/torchrepro/cache", writable=True)] if external.cache else []),
        ]
        for number, file in enumerate(category.config_files):
            pinned = f"config-{number + 1}{PurePosixPath(file).suffix}"
            inputs[pinned] = self.config.suite_file(file)
            mounts.append(Mount("input", f"/torchrepro/config/{file}", file=pinned))
        options = {"--timeout": external.test_timeout, "-m": category.markers, "-k": keyword}
        arguments = (*(f"{flag}={value}" for flag, value in options.items() if value), *external.args, *category.args)
        steps = [
            Step(
                name=path,
                kind="tests",
                image=self.image,
                argv=pytest_events.command(path, *arguments),
                env=self.env,
                workdir=SUITE,
                needs=replace(self.needs, mounts=tuple(mounts)),
                test=path,
                must_execute=not keyword,
                external=True,
                summaries=external.summaries,
            )
            for path in paths
        ]
        return self._plan(steps, inputs)

    def tests(
        self,
        tests: Sequence[str],
        unknown: Sequence[str],
        durations: Mapping[str, float],
        keywords: Mapping[str, str] | None = None,
    ) -> Plan:
        """Plan these test files, and split one that would outlast the timeout into parts.

        `unknown` has the listed files that the commit lacks, and `keywords` a -k for those that run only in part.
        """
        if external := self.config.suite.external:
            return self._external(external, tests)
        asked = self.keyword
        steps, split = [], {}
        for test in tests:
            own = keywords.get(test) if keywords else None
            keyword = asked or own
            if asked and own:
                keyword = f"({asked}) and ({own})"
            must_execute = self._is_critical(test) and keyword in (None, self.category.sanity_filters.get(test))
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

    def script_shards(self, count: int) -> Plan:
        """Plan upstream's own test script, which chooses the files and divides them among its shards."""
        script = self.config.platform.full_tier_script
        if self.keyword:
            raise UsageError("This platform's full tier is a script, which takes no -k.", "Add -i, or choose a tier.")
        # The script passes no --save-xml, and CI is the other way to get reports. Nor does it load the plugin.
        step = runtest.without_plugin(self._step("run_test", None, False))
        env = {"TEST_CONFIG": "default", **step.env, "CI": "1", "NUM_TEST_SHARDS": str(count)}
        steps = [
            replace(step, name=f"{script[-1]} ({n}/{count})", argv=script, env=env | {"SHARD_NUMBER": str(n)})
            for n in range(1, count + 1)
        ]
        return replace(self._plan(steps, {}), estimates=(1.0,) * count)

    def sanity_gate(self) -> Plan:
        """Plan the `sanity` command: our own checks of the image, and a few of PyTorch's cases."""
        gate = self.config.suite.sanity_gate
        if gate is None:
            raise UsageError(f"The suite {self.config.platform.suite} has no sanity_gate.", "Use `test`, or add one.")
        checks = Mount("input", f"{CHECKOUT}/{file_id(SANITY_GATE)}", file=_GATE)
        steps = [self._step(SANITY_GATE, None, True, checks), self._step(gate.smoke_file, gate.smoke_filter, True)]
        return self._plan(steps, {_GATE: (SCRIPTS / _GATE).read_bytes()})
