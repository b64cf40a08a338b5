"""Write a history as a static site, which works from disk or from any web server and loads nothing from elsewhere.

- index.html has the grid, with the worst tests of each kind.
- history-data/ has the other tests and the messages, which load when they are needed. Only the first 1,000 failed or
  flaky cases of a job have the end of their traceback.
- nights/RUN/ has the report, the bisection and the logs of the night that began with that run.
"""

import base64
import hashlib
import re
import shlex
import zlib
from collections.abc import Iterable
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from torchrepro.history.document import job_document, night_document
from torchrepro.history.failures import shown_message
from torchrepro.history.grid import KINDS, GridRow
from torchrepro.history.jobs import IndexedJob
from torchrepro.history.night_pages import write_nights
from torchrepro.history.nights import TestedNight
from torchrepro.history.query import History
from torchrepro.history.site_files import DATA, DATA_START, NIGHTS, PAGE, remove_others, write_file
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.util.text import printable, without_credentials
from torchrepro.workspace.reproduce import PROGRAM

_FIRST_ROWS = 200  # How many of each kind index.html holds itself.
_FIRST_TEXT = 100_000  # The same, in characters, since an id can be of any length.


def write_site(history: History, folder: Path, is_narrowed: bool) -> Path:
    """Write the site, and return the path of its index.html.

    A data file is named by its content and the page is written last, so a reader never gets parts of two sites.
    """
    nights = write_nights(history.of_every_test() if is_narrowed else history, folder, history.notes)
    written = {f"{NIGHTS}/{night}/{name}" for night, pages in nights.items() for name in pages.files}
    logs = {run: steps for pages in nights.values() for run, steps in pages.logs.items()}

    def data_file(value: object) -> str:
        # A script, because a page that is opened from disk may not fetch.
        packed = base64.b64encode(zlib.compress(msgspec.json.encode(value)))
        name = f"{DATA}/{hashlib.sha256(packed).hexdigest()[:20]}.js"
        write_file(folder, name, DATA_START + packed + b'";\n')
        written.add(name)
        return name

    def job_data(job: IndexedJob) -> dict[str, Any]:
        failures = job.failures(history.index) if job.category in history.grid.names else {}
        messages = {test: (shown_message(case), printable(case.details), case.step) for test, case in failures.items()}
        own_logs = logs.get(job.run, {})
        file = data_file({"messages": messages, "logs": own_logs}) if messages or own_logs else None
        workflow = job.record.workflow_run if job.record else None
        return job_document(job) | {"url": workflow and workflow.url, "file": file}

    def night_data(night: TestedNight) -> dict[str, Any]:
        pages = nights.get(night.id)
        has = {"has_report": bool(pages), "has_bisection": bool(pages and pages.has_bisection)}
        return night_document(night, job_data) | {"id": night.id} | has

    context, grid = history.context, history.grid
    config, upstream = context.config, without_credentials(context.upstream or "")
    registry = context.options.registry if context.registry else None
    where = WorkspaceOptions(platform=config.name, suite=config.other_suite, registry=registry)
    data = {
        "title": " ".join(filter(None, (config.name, config.other_suite))),
        "program": PROGRAM,
        "options": shlex.join(where.words()),
        "commits": f"{upstream.removesuffix('.git')}/commit/" if upstream.startswith("https://github.com/") else None,
        "notes": [printable(note) for note in history.notes],
        "categories": list(grid.names),
        "nights": [*map(night_data, history.nights)],
        "tests": grid.size,
        "totals": grid.totals,
        "first": _table(history, {kind: _first(grid.rows(kind)) for kind in KINDS}),
        "all": data_file(_table(history, {kind: grid.rows(kind) for kind in KINDS})),
    }
    write_file(folder, PAGE, _page(data))
    remove_others(folder, written)
    return folder / PAGE


def _first(rows: Iterable[GridRow]) -> Iterable[GridRow]:
    """Yield the rows that fit into index.html itself."""
    size = 0
    for row in islice(rows, _FIRST_ROWS):
        size += len(row.id) + len(row.trend.row)
        if size > _FIRST_TEXT:
            return
        yield row


def _table(history: History, kinds: dict[str, Iterable[GridRow]]) -> dict[str, Any]:
    """Pack rows for the page. Many share a trend and culprits, so each names those by their places in lists."""
    trends: dict[object, int] = {}
    culprits: dict[object, int] = {}

    def packed(row: GridRow) -> tuple[object, ...]:
        blamed = tuple(history.culprits.of(row).items())
        trend = trends.setdefault(row.trend, len(trends))
        culprit = culprits.setdefault(blamed, len(culprits))
        return row.category, row.number, row.id, row.variant, trend, culprit, row.slower

    rows = {kind: list(map(packed, rows)) for kind, rows in kinds.items()}
    return {"rows": rows, "trends": list(trends), "culprits": list(culprits)}


def _page(data: dict[str, Any]) -> bytes:
    """Fill in index.html, with a content security policy that allows only its own style and script."""
    page, style, script = (
        (files(__package__) / "page" / name).read_text(encoding="utf-8").encode()
        for name in ("index.html", "style.css", "script.js")
    )
    style_hash, script_hash = (base64.b64encode(hashlib.sha256(source).digest()) for source in (style, script))
    parts = {
        b"policy": b"default-src 'none'; style-src 'sha256-%s'; script-src 'sha256-%s' 'self' file:; img-src data:; "
        b"base-uri 'none'; form-action 'none'" % (style_hash, script_hash),
        b"style": style,
        b"script": script,
        b"data": msgspec.json.encode(data).replace(b"<", rb"\u003c"),  # So that no text can end its element.
    }
    return re.sub(rb"\{\{ (\w+) \}\}", lambda place: parts[place[1]], page)
