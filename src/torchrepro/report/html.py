"""One page that needs nothing else, and may load nothing else."""

import base64
import hashlib
from dataclasses import dataclass
from importlib.resources import files

import jinja2
from markupsafe import Markup

from torchrepro.core.record import StepRecord
from torchrepro.core.runs import Run
from torchrepro.core.text import first_line, printable, shorten
from torchrepro.core.units import plural, show_duration
from torchrepro.report.model import Report, log_tail

_MAX_LOGS = 50


@dataclass(frozen=True)
class _Bar:
    step: StepRecord
    left: float  # In percent, like the width.
    width: float
    log: str


def _timeline(run: Run) -> list[_Bar]:
    steps = run.record.steps
    spans = {i: (step.started.timestamp(), step.duration) for i, step in enumerate(steps) if step.started}
    first = min((start for start, _ in spans.values()), default=0)
    scale = 100 / max([0.001, *(start + duration - first for start, duration in spans.values())])
    logged = [index for index, step in enumerate(steps) if step.outcome != "passed"][:_MAX_LOGS]
    bars = []
    for index, step in enumerate(steps):
        start, duration = spans.get(index, (first, 0))
        width = max(duration * scale, 0.5) if index in spans else 0
        log = log_tail(run, index) if index in logged else ""
        bars.append(_Bar(step, round(min((start - first) * scale, 99.5), 2), round(width, 2), log))
    return bars


def _read(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _without_controls(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(first_line=first_line, shorten=shorten, plural=plural, duration=show_duration)
    style, script = _read("style.css"), _read("script.js")
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    return environment.from_string(_read("page.html")).render(
        report=report,
        timeline=_timeline,
        style=Markup(style),
        script=Markup(script),
        policy=f"{policy}; base-uri 'none'; form-action 'none'",
    )
