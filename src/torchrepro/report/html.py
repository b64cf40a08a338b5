"""Render the templates in `page/`.

Each page is one file that works offline. Its Content Security Policy allows its own style and script, and no request.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

import torchrepro
from torchrepro.model.plan import Step
from torchrepro.model.variables import secret_variables
from torchrepro.report import wording
from torchrepro.report.links import GENERATOR, SiteLinks, anchor
from torchrepro.report.model import Report, command_to_show, reason_to_show
from torchrepro.report.time_axis import TimeAxis
from torchrepro.util.digest import digest_of
from torchrepro.util.masking import Mask
from torchrepro.util.text import first_line, printable, shorten, without_credentials
from torchrepro.util.units import plural, show_duration


@cache
def _read(name: str) -> str:
    return (files(__package__) / "page" / name).read_text(encoding="utf-8")


def _allowed(source: str) -> str:
    """Name an inline style or script in the policy, by its hash."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _masked(text: str, step: Step) -> str:
    """Hide the step's secrets. Earlier releases stored a platform's variables whole, in the step and its command."""
    secrets = secret_variables(f"{name}={value}" for name, value in step.env.items())
    return Mask(secrets.values()).text(text)


def _without_controls(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def templates_hash() -> str:
    """Hash the templates and our version, so that the history site can tell when a page is out of date."""
    names = sorted(file.name for file in (files(__package__) / "page").iterdir())
    return digest_of(torchrepro.__version__, [*map(_read, names)])


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_controls,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(first_line=first_line, shorten=shorten, plural=plural, duration=show_duration)
    environment.filters.update(masked=_masked, without_credentials=without_credentials)
    environment.globals.update(anchor=anchor, generator=GENERATOR, wording=wording)
    environment.globals.update(command_to_show=command_to_show, reason_to_show=reason_to_show)
    return environment


def render_page(template: str, site: SiteLinks | None, **variables: object) -> str:
    """Render a template inside the frame. `site` is None unless the page is a part of the history site."""
    style, script = _read("style.css"), _read("script.js")
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    policy += "; base-uri 'none'; form-action 'none'"
    frame = {"style": Markup(style), "script": Markup(script), "site": site, "template": template}
    return _environment().get_template(template).render(**variables, **frame, policy=policy)


def render_html(report: Report, site: SiteLinks | None = None) -> str:
    """Render the page of a night, or of one run."""
    return render_page("page.html", site, report=report, TimeAxis=TimeAxis)
