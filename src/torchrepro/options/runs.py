"""The options of the commands that start from a run."""

from torchrepro.model.testnames import parse_pasted_test
from torchrepro.options import values
from torchrepro.options.declaration import Group, Option, declare
from torchrepro.options.hud import HudOptions
from torchrepro.options.investigate import own_repository
from torchrepro.options.revision import revision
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
            "only these: test/test_nn.py::Class::test_name, a part of that, or a pasted line",
            "ID",
            parse_pasted_test,
            many=True,
        ),
    )
    flaky: bool = declare(False, Option("take newly flaky tests too"))


class ReproOptions(Group):
    """How failures are run again."""

    full: bool = declare(False, Option("run all the recorded commands, not only the failed cases"))
    repeat: int | None = declare(None, Option("how often to try each test", "N", values.count))


class FileOptions(Group):
    """Your own files."""

    file: tuple[str, ...] = declare(
        (),
        Option(
            "copy this file or folder to where the check or the shell starts", "PATH", values.location, repeats=True
        ),
    )


class BisectOptions(Group):
    """A bisection's ends and budget."""

    command: str | None = declare(
        None, Option("your own check, run in /pytorch: 0 is good, 125 untestable, else bad", "CMD", values.command)
    )
    script: str | None = declare(
        None,
        Option("your own check, as a file: run with python if it ends in .py, else executed", "FILE", values.location),
    )
    files: FileOptions = FileOptions()
    good: str | None = declare(
        None,
        Option("a commit on which the tests pass (default: the last known, else searched for)", "COMMIT", revision),
    )
    bad: str | None = declare(
        None,
        Option("a later commit on which they fail (default: the latest nightly's source)", "COMMIT", revision),
    )
    good_image: str | None = declare(None, Option("an image of the good commit", "REF", values.image))
    bad_image: str | None = declare(None, Option("an image of the bad commit", "REF", values.image))
    find_fix: bool = declare(False, Option("find the commit that made them pass; --bad is then the older end"))
    metric: str | None = declare(
        None,
        Option(
            "find where the check's time, peak memory, or the number in this pattern's group changed",
            "time|memory|REGEX",
            values.metric,
        ),
    )
    no_confirm: bool = declare(False, Option("stop at a suspect, with no compile to prove it"))
    native_arch: bool = declare(False, Option("compile for this host's GPU only, even with a warm build tree"))
    max_compiles: int | None = declare(
        None, Option("end with the remaining range after this many", "N", values.count_or_zero)
    )
    max_time: int | None = declare(
        None, Option("start no probe after this long, such as 4h", "DURATION", parse_duration)
    )


class ReportOptions(Group):
    """Who is told."""

    to_hud: HudOptions = HudOptions()
    notify_email: tuple[str, ...] = declare(
        (), Option("send the verdict to these people", "ADDRESS", values.email, many=True)
    )
    # Empty for the environment's.
    notify_webhook: str | None = declare(
        None,
        Option(
            "send the verdict to Teams or Slack (default, and safer: TORCHREPRO_WEBHOOK_URL)",
            "URL",
            values.webhook,
            secret=True,
        ),
    )
    webhook_format: str | None = declare(
        None, Option("for an address that does not tell", "teams|slack", values.one_of("teams", "slack"))
    )
    notify_on: str | None = declare(
        None, Option("when to notify (default: always)", "always|new-failures", values.one_of("always", "new-failures"))
    )
    file_issues: str | None = declare(
        None, Option("keep one issue for each culprit in this repository of your own", "OWNER/REPO", own_repository)
    )
