"""Requests that a red night makes of a registry with Quay's habits, after one week of nights and after three years."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Measurement
from tests.support.lab import serve_registry
from tests.support.quay_server import serve_quay
from torchrepro.registry.tag_index import INDEX_TAG
from torchrepro.sample import write_sample

WEEK, THREE_YEARS = 7, 1096


def _old_tags(nights: int) -> list[str]:
    """Those of a night with a build, and a plan and a record for each of four categories."""
    tags = []
    for number in range(nights):
        sha, day = hashlib.sha256(str(number).encode()).hexdigest()[:40], date(2020, 1, 1) + timedelta(number)
        tags += [f"sample_nightly_main_git{sha[:7]}", f"sample-{sha}-{sha[:12]}"]
        jobs = [(form, name) for name in ("cpu", "inductor", "sgpu", "mgpu") for form in ("plan", "run")]
        for at, (form, category) in enumerate([("run", "build"), *jobs]):
            tags += [f"{form}-sample-{sha}-{category}-{day:%Y%m%d}-083000-{at:08x}-s{sha[:8]}", f"job-{sha[:8]}-{at}"]
    return tags


@dataclass
class _Nights:
    bench: Bench
    options: tuple[str, ...]
    count: int = 0

    def job(self, runner: str, command: str, *arguments: str) -> Any:
        home = self.bench.scratch / f"night-{self.count}-{runner}"
        env = ("env", f"TORCHREPRO_HOME={home}", f"GITHUB_RUN_ID={self.count}", "GITHUB_EVENT_NAME=schedule")
        return json.loads(self.bench.output(*env, *TORCHREPRO, command, *self.options, *arguments, "--json"))

    def test(self, sha: str, shards: int) -> str:
        """The workflow's commands up to the tests, on two runners. Returns the night's name."""
        self.count += 1
        digest = self.job("a", "build", f"--sha={sha}", "--push")["image"]["digest"]
        self.job("a", "finish", "--category=build", "--push")
        plans = self.job("b", "select", f"--image=@{digest}", "--category=cpu", f"--shards={shards}", "--push")["plans"]
        for runner, shard in zip("ab", plans["cpu"]["shards"], strict=False):
            job = ("--category=cpu", f"--shard={shard}", "--push")
            self.job(runner, "test", *job, f"--plan={plans['cpu']['id']}", "--allow-failures")
            self.job(runner, "finish", *job)
        return f"actions-{self.count}"

    def red(self, sha: str) -> None:
        night = self.test(sha, shards=2)
        self.job("a", "report", night, "--category=cpu", "--fail-on-error")
        found = self.job("b", "investigate", night, "--push", "--max-compiles=0")
        if not found["results"] or self.job("a", "report", night, "--fail-on-error")["conclusion"] != "failure":
            raise BrokenBenchmark("The red night had nothing to investigate.")
        self.job("a", "finish", "--push")


def measure(bench: Bench) -> Iterator[Measurement]:
    sample = write_sample(bench.scratch / "requests-upstream")
    folder, saved = bench.scratch / "registry", bench.scratch / "registry-after-a-week"
    folder.mkdir()
    with serve_registry(folder) as real, serve_quay(real.address, folder) as quay:
        repository = quay.repository("nights")
        bench.env |= quay.env
        nights = _Nights(bench, ("--platform=sample", f"--upstream={sample.path}", f"--registry={repository}"))
        for sha in (sample.nights[:-1] * WEEK)[-WEEK:]:
            nights.test(sha, shards=1)
        shutil.copytree(folder / "data", saved)

        def requests(age: int) -> tuple[int, int]:
            """For making the index anew, and for the night."""
            shutil.rmtree(folder / "data")
            shutil.copytree(saved, folder / "data")
            quay.old_tags, quay.cache_seconds = _old_tags(age - WEEK), 0
            quay.delete(repository, INDEX_TAG)
            quay.requests.clear()
            nights.job("a", "finish", "--push")
            once, quay.cache_seconds = quay.pages_listed, 120
            quay.requests.clear()
            nights.red(sample.nights[-1])
            return once, len(quay.requests)

        requests(WEEK)  # podman asks less about layers that it has pushed before.
        (_, young), (pages, old) = requests(WEEK), requests(THREE_YEARS)
    basis = f"{old:,} requests against {young:,}; listing the tags once, for the index, took {pages} pages"
    yield Measurement("a night's requests after three years, over those after a week", old / young, 1, "x", basis)
