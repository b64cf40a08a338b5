"""Declare the options of the commands that read runs: triage, logs, repro, bisect, history and report."""

from torchrepro.model.testnames import parse_pasted_test
from torchrepro.options import values
from torchrepro.options.declaration import Group, Option, declare
from torchrepro.util.units import parse_duration

_RUN_FORMS = "a run id, last (the default), a run's folder or zip, an Actions run's URL, or a commit"


class LookupOptions(Group):
    """Which run."""

    run: str | None = declare(None, Option(_RUN_FORMS, "RUN", values.location, positional=True))
    against: str | None = declare(
        None, Option("the run to compare with (default: that of the nearest earlier commit)", "RUN", values.location)
    )


class CaseOptions(Group):
    """Which of a run's tests."""

    test: tuple[str, ...] = declare(
        (),
        Option(
            "only these tests: an id such as test/test_nn.py::Class::test_name, part of one, or a line from a log",
            "ID",
            parse_pasted_test,
            many=True,
        ),
    )
    flaky: bool = declare(False, Option("include tests that have become flaky"))


class ReproOptions(Group):
    """How to run failures again."""

    full: bool = declare(False, Option("run everything that the run ran, not only its failed tests"))
    repeat: int | None = declare(None, Option("run each test this many times", "N", values.count))


class FileOptions(Group):
    """Your own files."""

    file: tuple[str, ...] = declare(
        (),
        Option("copy this file or folder into the container", "PATH", values.location, repeats=True),
    )


class ScriptOptions(Group):
    """The script of `run`."""

    script_file: str | None = declare(
        None, Option("a Python script or an executable file", "SCRIPT", values.location, positional=True)
    )


class BisectOptions(Group):
    """Your own check, what to bisect, and for how long."""

    command: str | None = declare(
        None,
        Option(
            "the check is this command, in /pytorch or the project: exit 0 is good, 125 untestable, any other bad",
            "CMD",
            values.command,
        ),
    )
    script: str | None = declare(
        None,
        Option("bisect this Python script or executable file: exit 0 is good", "FILE", values.location),
    )
    files: FileOptions = FileOptions()
    bad_if: str | None = declare(
        None, Option("the check is bad if its output matches, whatever its exit code", "REGEX", values.pattern)
    )
    good: str | None = declare(
        None,
        Option(
            "a commit, or what --torch takes, on which it passes (default: the last known one, or search for one)",
            "COMMIT",
            values.commit_or_torch,
        ),
    )
    bad: str | None = declare(
        None,
        Option("one on which it fails (default: the latest nightly)", "COMMIT", values.commit_or_torch),
    )
    project_good: str | None = declare(
        None, Option("a commit of --project on which it passes, to search its history too", "REV", values.git_name)
    )
    project_bad: str | None = declare(
        None, Option("one on which it fails (default: the project as it is now)", "REV", values.git_name)
    )
    good_image: str | None = declare(None, Option("an image of the good commit", "REF", values.image))
    bad_image: str | None = declare(None, Option("an image of the bad commit", "REF", values.image))
    find_fix: bool = declare(False, Option("find the commit that fixed the tests; --bad is then the older commit"))
    metric: str | None = declare(
        None,
        Option(
            "bisect a change in the script's time, its peak memory, or a number that it prints",
            "time|memory|REGEX",
            values.metric,
        ),
    )
    no_confirm: bool = declare(False, Option("stop at a suspect, and do not compile to confirm it"))
    native_arch: bool = declare(
        False, Option("compile for this host's GPU only, even if an earlier build could be reused")
    )
    max_compiles: int | None = declare(
        None,
        Option(
            "stop after this many compiles, besides those of a good or bad end with no image", "N", values.count_or_zero
        ),
    )
    max_time: int | None = declare(
        None, Option("try no further commit after this long, such as 4h", "DURATION", parse_duration)
    )


class InvestigateOptions(Group):
    """After a red night."""

    investigate: bool = declare(False, Option("afterwards, bisect the new failures, within --max-time"))


class HistoryOptions(Group):
    """How far back."""

    nights: int = declare(90, Option("how many of the latest nights to read (default: 90)", "N", values.count))


class HudOptions(Group):
    """PyTorch's HUD."""

    hud: bool = declare(False, Option("send the result to PyTorch's HUD"))
    correct: bool = declare(False, Option("with --hud: replace a wrong result that the HUD already has"))


class ReportOptions(Group):
    """Notifications."""

    to_hud: HudOptions = HudOptions()
    notify_email: tuple[str, ...] = declare(
        (), Option("mail the result to these addresses", "ADDRESS", values.email, many=True)
    )
    # It is empty when the URL comes from the environment.
    notify_webhook: str | None = declare(
        None,
        Option(
            "post the result to Teams or Slack; TORCHREPRO_WEBHOOK_URL is the default, and safer",
            "URL",
            values.webhook,
            secret=True,
        ),
    )
    webhook_format: str | None = declare(
        None, Option("the webhook's kind, if its URL does not show it", "teams|slack", values.one_of("teams", "slack"))
    )
    notify_on: str | None = declare(
        None, Option("when to notify (default: always)", "always|new-failures", values.one_of("always", "new-failures"))
    )
    file_issues: str | None = declare(
        None,
        Option(
            "file and update one issue for each culprit, in this repository of your own",
            "OWNER/REPO",
            values.own_repository,
        ),
    )
