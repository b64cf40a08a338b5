"""Plan a test run, and carry out any plan."""

import shlex
from pathlib import Path
from typing import Any

from torchrepro.core.config import DATA_ROOT, Category
from torchrepro.core.errors import Conclusion, InfraError, UsageError
from torchrepro.core.plan import Needs, Plan, Volume
from torchrepro.core.record import UNKNOWN_COMMIT
from torchrepro.core.runs import Run
from torchrepro.core.units import plural
from torchrepro.engine.base import Placement
from torchrepro.engine.gpus import Allocation
from torchrepro.pipeline.choosing import DEFAULT_TIER, UNCHECKED, choose
from torchrepro.pipeline.context import Context
from torchrepro.pipeline.images import Subject, imagine_subject, obtain_subject
from torchrepro.pipeline.recorder import Recorder, new_run
from torchrepro.pipeline.testplan import Planner
from torchrepro.upstream import runtest

SANITY = "sanity"
_MAX_DISABLED_BYTES = 2**24
_WHERE = ("upstream", "registry", "image", "engine", "config_dir")
_WHAT = ("tier", "keyword", "timeout", "memory", "disabled_tests", "include")


def run_category(context: Context, category: str) -> Run:
    request, config = context.request, context.config
    settings = Category(timeout=1800) if category == SANITY else config.category(category)
    lacks_gpus = settings.min_gpus and len(context.gpus.usable) < settings.min_gpus
    subject = imagine_subject(context) if request.dry_run or lacks_gpus else obtain_subject(context)
    image_env = subject.contents.env if subject.contents else {}
    planner = Planner(config, settings, request, subject.runnable, image_env, _disabled_tests(context))
    if category == SANITY:
        plan = planner.sanity_gate()
    else:
        selection = choose(context, subject, category)
        plan = planner.tests(selection.tests, selection.unknown)
    if request.dry_run:
        context.progress.say(UNCHECKED)
    flags = ["--platform", config.name, *([] if subject.sha == UNKNOWN_COMMIT else ["--sha", subject.sha])]
    flags += request.flags(*_WHERE, *(("timeout", "memory") if category == SANITY else _WHAT))
    return run_plan(
        context,
        plan,
        subject,
        category=category,
        tier="" if request.include or category == SANITY else request.tier or DEFAULT_TIER,
        filtered=category != SANITY and bool(request.include or request.keyword),
        reproduce=pasteable(category, flags),
    )


def pasteable(category: str, flags: list[str]) -> str:
    if category in ("cpu", "inductor", "sgpu", "mgpu", SANITY) and (DATA_ROOT / "noxfile.py").exists():
        return shlex.join(["scripts/nox", "-s", SANITY if category == SANITY else f"tests-{category}", "--", *flags])
    return shlex.join(["torchrepro", *([SANITY] if category == SANITY else ["test", "--category", category]), *flags])


def _allocate(context: Context, needs: Needs) -> Allocation:
    return context.gpus.allocate(needs) if needs.max_gpus else Allocation()


def run_plan(context: Context, plan: Plan, subject: Subject, **fields: Any) -> Run:
    gpus = max((_allocate(context, step.needs) for step in plan.steps), key=lambda a: len(a.gpus), default=None)
    run = new_run(
        context,
        gpus,
        sha=subject.sha,
        sha_asserted=subject.sha_asserted,
        image=subject.identity,
        absent=plan.absent,
        **fields,
    )
    recorder = Recorder(context, run)
    placements = []
    for index, step in enumerate(plan.steps):
        recorder.add(step)
        volumes: dict[Volume, Path] = {"reports": run.reports(index), "input": run.inputs}
        name = f"torchrepro-{context.lease.owner}-{run.record.id[-6:]}-{index + 1}"
        placements.append(Placement(name, context.lease.owner, volumes, _allocate(context, step.needs)))
        recorder.show_as(index, context.renderer.command(step, placements[-1]))
    needed = max((step.needs.min_gpus for step in plan.steps), default=0)
    shortage = _gpu_shortage(context, needed) if needed else None
    if context.request.dry_run:
        if shortage:
            context.progress.warn(shortage)
        folders = [run.reports(index) for index, step in enumerate(plan.steps) if step.kind == "tests"]
        run.set_up.append(shlex.join(["mkdir", "-p", *map(str, [run.inputs, *folders])]))
        for name, content in plan.inputs.items():
            escaped = content.decode().replace("\\", "\\\\").replace("\n", "\\n")
            run.set_up.append(f"printf %b {shlex.quote(escaped)} > {shlex.quote(str(run.inputs / name))}")
        return run
    with recorder.recording():
        recorder.pin(plan.inputs)
        if shortage:
            run.record.conclusion, run.record.reason, run.record.too_few_gpus = Conclusion.SKIPPED, shortage, True
            return run
        for index, placement in enumerate(placements):
            if not recorder.stopped:
                recorder.execute(index, placement)
    return run


def _gpu_shortage(context: Context, needed: int) -> str | None:
    found = len(context.gpus.usable)
    message = f"These tests need {plural(needed, 'GPU')}, and this host has {found} to give. {context.gpus.remark}"
    return message.strip() if found < needed else None


def _disabled_tests(context: Context) -> bytes | None:
    """Fetched only on request, and then pinned in the record."""
    source = context.request.disabled_tests or context.config.platform.disabled_tests
    if source in (None, "none"):
        return None
    if str(source).startswith(("http://", "https://")):
        content = b"{}" if context.request.dry_run else _download(str(source))
    else:
        try:
            with (context.request.cwd / str(source)).open("rb") as file:
                content = file.read(_MAX_DISABLED_BYTES + 1)
        except OSError as error:
            raise UsageError(f"Cannot read {source}: {error.strerror}.", "Name a JSON file or a URL.") from None
    if len(content) > _MAX_DISABLED_BYTES:
        raise UsageError(f"{source} is larger than the limit of 16 MiB.", "Check that it lists disabled tests.")
    return runtest.disabled_tests_file(content, str(source))


def _download(url: str) -> bytes:
    import requests

    from torchrepro.core.web import read_at_most, session

    try:
        with session().get(url, timeout=30, stream=True) as response:
            response.raise_for_status()
            return read_at_most(response, _MAX_DISABLED_BYTES + 1)
    except requests.RequestException as error:
        raise InfraError(f"Cannot fetch the disabled tests: {error}", "Pass --disabled-tests FILE or none.") from None
