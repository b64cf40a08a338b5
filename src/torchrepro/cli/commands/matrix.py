"""The `matrix` command: list a platform's cells as the jobs of a workflow."""

import json
from fnmatch import fnmatchcase
from typing import Any

from torchrepro.cli.results import Result
from torchrepro.cli.summary import table
from torchrepro.cli.terminal import Terminal
from torchrepro.config.categories import requested_categories
from torchrepro.config.loader import load_cells
from torchrepro.options.workspace import JobOptions
from torchrepro.util.errors import UsageError, suggest
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_MAX_JOBS = 256  # GitHub's limit for one matrix.


def _chosen(context: Context, words: tuple[str, ...]) -> dict[str, str]:
    """Return the test cells that --cells asks for, each with the cell that builds it."""
    cells = load_cells(context.config.name, context.options.config_dir)
    tested = {cell.name: cell.builder for cell in cells if cell.is_tested}
    matches = {word: [name for name in tested if fnmatchcase(f"-{name}-", f"*-{word}-*")] for word in words}
    for word, names in matches.items():
        if not names:
            raise UsageError(f"No cell of {context.config.name} matches '{word}'.", suggest(word, tested))
    return {name: tested[name] for name in tested if not matches or any(name in names for names in matches.values())}


def _job(cell: Context, **keys: str) -> dict[str, Any]:
    labels = cell.config.platform.runner
    return {"platform": cell.config.name, **keys, **({"runner": list(labels)} if labels else {})}


def _jobs(context: Context, options: JobOptions) -> dict[str, list[dict[str, Any]]]:
    builds, tests, reports = {}, [], []
    for name, builder in _chosen(context, options.cells).items():
        cell = context.on_platform(name)
        asked = requested_categories(cell.config, options.categories)
        categories = [c for c in asked if c in (cell.config.platform.default_categories or asked)]
        # Each test job fetches a published wheel itself, so there is nothing to hand over.
        build = "" if cell.config.platform.wheel else builder
        if not asked or (categories and build):
            builds[builder] = _job(context.on_platform(builder))
        for category in categories:
            count = cell.config.category(category).shards
            tests += [_job(cell, category=category, shard=f"{n + 1}/{count}", build=build) for n in range(count)]
            reports.append(_job(cell, category=category))
    if len(tests) > _MAX_JOBS:
        raise UsageError(f"That is {len(tests)} test jobs, and GitHub takes {_MAX_JOBS}.", "Use fewer cells or shards.")
    return {"builds": list(builds.values()), "tests": tests, "reports": reports}


def run(context: Context, terminal: Terminal, options: JobOptions) -> Result:
    jobs = _jobs(context, options)
    # Once, so that a nightly which lands in mid-run cannot split the jobs between two commits.
    sha = "" if context.options.dry_run else requested_commit(context)
    set_outputs(sha=sha, **{kind: json.dumps(listed) if listed else "" for kind, listed in jobs.items()})
    rows = table("Cell", "Job", "Runner")
    for job in (*jobs["builds"], *jobs["tests"]):
        what = f"{job['category']} {job['shard']}" if "category" in job else "build"
        rows.add_row(job["platform"], what, ", ".join(job.get("runner", ())))
    terminal.show(rows if jobs["builds"] or jobs["tests"] else "None of those cells runs those categories.")
    return Result(0, {"sha": sha, **jobs})
