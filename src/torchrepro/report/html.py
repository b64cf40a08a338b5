"""One page that needs nothing else, and may load nothing else."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from markupsafe import Markup

from torchrepro.report.model import Report
from torchrepro.report.timeline import Timeline
from torchrepro.util.text import first_line, printable, shorten
from torchrepro.util.units import plural, show_duration


def _read(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _without_controls(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render_page(template: str, **variables: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(first_line=first_line, shorten=shorten, plural=plural, duration=show_duration)
    style, script = _read("style.css"), _read("script.js")
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    return environment.get_template(template).render(
        **variables, style=Markup(style), script=Markup(script), policy=f"{policy}; base-uri 'none'; form-action 'none'"
    )


def render_html(report: Report) -> str:
    return render_page("page.html", report=report, Timeline=Timeline)
