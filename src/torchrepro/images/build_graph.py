"""Tell which jobs of a build a change to some files runs again, and how long they take, from what ninja has logged.

An object is compiled again if its source changes, or a file that it included, or a precompiled header that it uses. No
log says which outputs a code generator will rewrite: a new operator reaches nearly every object, and a new tag a few.

A set of jobs is an int with one bit for each, since a search asks about thousands of sets of thousands of jobs.
"""

import posixpath
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, reduce
from operator import or_
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from torchrepro.images.ninja_files import read_deps, read_jobs, read_seconds

Jobs = int
_Label = TypeVar("_Label", bound=Hashable)

_OBJECTS = (".o", ".obj", ".pch", ".gch")
_CACHED_SECONDS = 0.3  # An object that was logged as quicker than this most likely came from the compiler cache.
_UNKNOWN_SECONDS = 10.0


def union(sets: Iterable[Jobs]) -> Jobs:
    return reduce(or_, sets, 0)


def _jobs_where(flags: Iterable[object]) -> Jobs:
    return int("0" + "".join("1" if flag else "0" for flag in flags)[::-1], 2)


def _made_from(path: str) -> set[str]:
    """List the names under which the build may read a source: its own, CMake's for a template, and hipify's."""
    hipified = path.replace("cudnn", "miopen").replace("cuda", "hip").replace("CUDA", "HIP")
    configured = [path.removesuffix(".in"), f"build/{path.removesuffix('.in')}"] if path.endswith(".in") else []
    return {path, *configured, f"{hipified[:-3]}.hip" if hipified.endswith(".cu") else hipified}


class BuildGraph:
    """The jobs that have run in one build folder. Paths are relative to the checkout, which is the folder's parent."""

    def __init__(self, folder: Path) -> None:
        workdir, jobs = read_jobs(folder)
        paths, deps = read_deps(folder)
        root = posixpath.dirname(posixpath.normpath(workdir.replace("\\", "/")))

        @cache
        def name(path: str) -> str:
            whole = path if path[1:2] == ":" else posixpath.join(workdir, path)
            return posixpath.normpath(whole.replace("\\", "/")).removeprefix(f"{root}/")

        logged = {name(path): seconds for path, seconds in read_seconds(folder).items()}
        # One that never ran is either no part of the build, or has to run whatever the commit.
        jobs = [job for job in jobs if job.outputs and name(job.outputs[0]) in logged]
        seconds = _uncached({name(job.outputs[0]): logged[name(job.outputs[0])] for job in jobs})
        jobs.sort(key=lambda job: seconds[name(job.outputs[0])])  # So that a set's highest bit is its slowest job.

        self._names = list(map(name, paths))
        included = {self._names[output]: files for output, files in deps.items()}
        self._inputs: list[array[int]] = []
        for job in jobs:
            listed = range(len(self._names), len(self._names) + len(job.inputs))
            self._names += map(name, job.inputs)
            self._inputs.append(included.get(name(job.outputs[0]), array("i")) + array("i", listed))
        self._sorted_names = sorted(set(self._names))
        self._readers: dict[str, Jobs] = {}

        self.objects = _jobs_where(job.outputs[0].endswith(_OBJECTS) for job in jobs)
        self._seconds = [seconds[name(job.outputs[0])] for job in jobs]
        tenths = [round(10 * seconds) for seconds in self._seconds]
        self._digits = [
            _jobs_where(one >> at & 1 for one in tenths) for at in range(max(tenths, default=0).bit_length())
        ]

        makers = {name(output): number for number, job in enumerate(jobs) for output in job.outputs}
        self._feeding: dict[Jobs, Jobs] = defaultdict(int)  # Jobs, and those whose outputs they all read.
        for maker, readers in self._readers_by(makers).items():
            self._feeding[readers] |= 1 << maker

    @classmethod
    def read(cls, folder: Path) -> "BuildGraph | None":
        """Read a build folder. Returns None if ninja has compiled nothing there, or its files are damaged."""
        try:
            graph = cls(folder)
        except (OSError, IndexError):
            return None
        return graph if graph.objects else None

    def _readers_by(self, labels: Mapping[str, _Label]) -> dict[_Label, Jobs]:
        """Find the jobs that read a file with each label, in one pass over what may be millions of includes."""
        label_of = [labels.get(name) for name in self._names]
        found: dict[_Label | None, bytearray] = defaultdict(lambda: bytearray(len(self._inputs) // 8 + 1))
        for job, inputs in enumerate(self._inputs):
            for label in set(map(label_of.__getitem__, inputs)):
                found[label][job // 8] |= 1 << job % 8
        return {label: int.from_bytes(bits, "little") for label, bits in found.items() if label is not None}

    def _files(self, path: str) -> set[str]:
        """List the build's files that a changed path stands for. A submodule stands for all that is in it."""
        start, end = (bisect_left(self._sorted_names, path + after) for after in "/0")
        return {*_made_from(path), *self._sorted_names[start:end]}

    def rebuilt(self, changes: Sequence[Collection[str]], regenerates: bool) -> list[Jobs]:
        """Find the jobs that each of these changes runs again, if generators rewrite all of their outputs, or none.

        Ask about all at once, since new paths take a pass over the log.
        """
        files = [{file for path in paths for file in self._files(path)} for paths in changes]
        if new := {file: file for some in files for file in some if file not in self._readers}:
            self._readers |= dict.fromkeys(new, 0) | self._readers_by(new)
        first = (union(self._readers[file] for file in some) for some in files)
        return [jobs | self._with_later_jobs(jobs if regenerates else jobs & self.objects) for jobs in first]

    def _with_later_jobs(self, jobs: Jobs) -> Jobs:
        before = 0
        while jobs != before:
            before = jobs
            jobs |= union(readers for readers, makers in self._feeding.items() if jobs & makers)
        return jobs

    def seconds(self, jobs: Jobs, at_once: int) -> float:
        """Estimate how long some jobs take if they do not wait for each other, with this many side by side."""
        total = sum((jobs & digit).bit_count() << at for at, digit in enumerate(self._digits)) / 10
        return max(total / at_once, self._seconds[jobs.bit_length() - 1]) if jobs else 0.0


def _uncached(logged: Mapping[str, float]) -> dict[str, float]:
    """Give each object that came from the compiler cache the mean time of the others."""
    objects = {name: seconds for name, seconds in logged.items() if name.endswith(_OBJECTS)}
    mean = fmean([seconds for seconds in objects.values() if seconds >= _CACHED_SECONDS] or [_UNKNOWN_SECONDS])
    return {**logged, **{name: mean for name, seconds in objects.items() if seconds < _CACHED_SECONDS}}
