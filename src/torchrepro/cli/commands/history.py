"""The `history` command: show each test's results night by night, or write them as a site."""

from contextlib import nullcontext

from rich.text import Text

from torchrepro.cli.results import Result
from torchrepro.cli.summary import styled
from torchrepro.cli.terminal import MARGIN, Terminal
from torchrepro.history.culprits import Attribution
from torchrepro.history.document import history_document
from torchrepro.history.grid import GridRow
from torchrepro.history.index import HistoryIndex, with_index
from torchrepro.history.nights import like_the_last_run
from torchrepro.history.query import History, index_path, read_history
from torchrepro.history.site import write_site
from torchrepro.history.site_files import check_output
from torchrepro.options.runs import CaseOptions, HistoryOptions
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.options.workspace import JobOptions, OutputOptions
from torchrepro.runner.conclusion import brief_reason
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural, show_duration
from torchrepro.workspace.context import Context

_SHOWN, _LISTED = 20, 500  # Of each kind, on the screen and in JSON.
_RECENT = 21
_MARKS = {
    "p": (".", "green"),
    "k": ("~", "yellow"),
    "f": ("F", "bold red"),
    "s": ("s", "dim"),
    "c": ("c", "dim"),
    "-": ("-", "dim"),
}
_HEADINGS = {"failing": "Failing", "flaky": "Flaky", "slower": "Slower", "fixed": "Failed, and passing again"}
_IF_ASKED_FOR = {"passing": "Passing", "skipped": "Skipped, or with no result of their own"}


def run(
    context: Context,
    terminal: Terminal,
    options: HistoryOptions,
    cases: CaseOptions,
    jobs: JobOptions,
    listing: UpkeepOptions,
    output: OutputOptions,
) -> Result:
    """Show the history. It exits 0 when it could read it, whatever that holds."""
    if output.output:
        check_output(output.output)
    context = like_the_last_run(context)

    def work(index: HistoryIndex) -> Result:
        with terminal.briefly() if terminal.is_screen else nullcontext():  # It names each job that it indexes.
            history = read_history(context, index, options.nights, jobs.category, cases.test)
            try:
                page = write_site(history, output.output, bool(cases.test)) if output.output else None
            except OSError as error:
                raise InfraError(
                    f"The site cannot be written: {error}.", "Name another folder with --output."
                ) from None
        document = history_document(history, listing.limit or _LISTED) if output.json else {}
        # All is read before anything is shown, as a damaged index makes this start again.
        for line in _lines(terminal, history, listing.limit or _SHOWN, bool(cases.test)):
            terminal.show(line)
        if page:
            terminal.show(f"Site: {page}")
        if not history.nights:
            where, name = "on this host or in the registry", context.config.name
            terminal.tell(f"There is no full run of {name} {where}. `torchrepro nightly` makes one.")
        for note in history.notes:
            terminal.warn(note)
        return Result(0, document | {"site": page and str(page)})

    return with_index(index_path(context), terminal, work)


def _lines(terminal: Terminal, history: History, limit: int, shows_all: bool) -> list[Text]:
    nights, totals, name = history.nights, history.grid.totals, history.context.config.name
    if not nights:
        return []
    title = f"{name}: {plural(len(nights), 'night')}, from {_when(history, 0)} to {_when(history, -1)}"
    last = {category: styled(conclusion) for category, conclusion in nights[-1].conclusions.items()}
    endings = {category: Text("no record", "yellow") for category in history.grid.names} | last
    lines = [
        Text(title, "bold"),
        Text("Last night: ") + Text(", ").join(Text(f"{job} ") + endings[job] for job in sorted(endings)),
        *(
            Text(terminal.wrapped(f"  {job.category}: {brief_reason(job.reason)}"), "dim")
            for job in nights[-1].jobs
            if job.reason and not (job.conclusion == Conclusion.FAILURE and job.record and job.record.counts.failed)
        ),
        Text("Tests: " + ", ".join(f"{count:,} {kind}" for kind, count in totals.items())),
    ]
    headings = _HEADINGS | (_IF_ASKED_FOR if shows_all else {})
    shown = {kind: rows for kind, rows in history.worst(limit).items() if rows and kind in headings}
    if shown:
        legend = "Newest night first: . passed, ~ flaky, F failed, s skipped, - not run"
        if any("c" in row.trend.row for rows in shown.values() for row in rows):
            legend += ", c cases in the file failed"
        lines.append(Text(legend, "dim"))
    for kind, rows in shown.items():
        lines += [Text(), Text(f"{headings[kind]}: {totals[kind]:,}", "bold")]
        for row in rows:
            marks = [_MARKS[status] for status in row.trend.row[::-1][: None if shows_all else _RECENT]]
            test = first_line(f"{row.id}{f' [{row.variant}]' if row.variant else ''}", 700)
            lines.append(Text.assemble("  ", *marks, f"  {row.category}  {test}"))
            lines += [Text(terminal.wrapped(f"      {remark}"), "dim") for remark in _remarks(history, row)]
        if totals[kind] > len(rows):
            lines.append(Text(f"  and {totals[kind] - len(rows):,} more: raise --limit, or narrow with --test"))
    return lines


def _when(history: History, night: int) -> str:
    tested = history.nights[night]
    return f"{tested.date} ({tested.sha[:12]}{', unverified' * tested.is_unverified})"


def _blamed(found: Attribution) -> str:
    blame = found.blame
    words = [blame.verdict, blame.commit[:12], first_line(blame.subject, 100), blame.pull_request_url]
    return " ".join(filter(None, [*words, found.unchecked and f"({found.unchecked})"]))


def _remarks(history: History, row: GridRow) -> list[str]:
    """Return the lines under a test's row: since when it fails, its culprit, and whether it is flaky or slower."""
    trend, remarks = row.trend, []
    if trend.failing_since is not None:
        last, passed = trend.row.rindex("f"), trend.last_passed
        before = "no pass in these nights" if passed is None else f"last passed {_when(history, passed)}"
        gone = f"; not executed after {history.nights[last].date}" if last < len(trend.row) - 1 else ""
        remarks.append(f"since {_when(history, trend.failing_since)}; {before}{gone}")
        if latest := history.culprits.of_failing(row):
            remarks.append(_blamed(latest))
        if message := first_line(history.message(row)):
            remarks.append(MARGIN + message)
    elif trend.last_failed is not None:
        fixed = {0: "", 1: "", 2: "fixed twice; "}.get(trend.times_fixed, f"fixed {trend.times_fixed} times; ")
        when = _when(history, trend.last_failed)
        remarks.append(f"{fixed}failed on {plural(trend.failures, 'night')}, last on {when}")
        found = sorted(history.culprits.of(row).items(), reverse=True)
        remarks += list({one.blame: _blamed(one) for _, one in found}.values())[:3]  # Each as on its first night.
    if trend.flake_rate:
        remarks.append(f"flaky on {trend.flake_rate:.1%} of {plural(trend.executed, 'night')}")
    if slower := row.slower:
        times = f"{show_duration(slower.before)} to {show_duration(slower.after)}"
        remarks.append(f"from {times} since {_when(history, slower.night)}")
    return remarks
