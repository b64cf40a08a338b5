"""Turn a command line into checked values, for the script, invoke and nox alike."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torchrepro import __version__
from torchrepro.cli.help import as_typed, examples_of, overview, title_of, titles, usage
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.model.variables import by_name, secrets_in, split_variables
from torchrepro.options.declaration import Option, Parse, flag
from torchrepro.options.testing import DeltaOptions
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials

Arguments = Mapping[str, Any]  # By option name. Each group takes its own from them.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.", f"`{self.prog} --help` lists the options.")


def _checked(option: Option) -> Parse:
    def check(text: str) -> object:
        try:
            return option.parse(text)
        except ValueError as error:
            harmless = text.partition("=")[0] if option is OPTIONS["env"] else without_credentials(text)
            may_hold_secret = option.secret or secrets_in(harmless) or re.search(r"(^|\s)[A-Za-z_]\w*=", harmless)
            shown = "the value" if may_hold_secret else repr(harmless[:80])
            raise argparse.ArgumentTypeError(f"{shown} is not valid: {error}") from None

    return check


def _parser(program: str, command: str, names: Sequence[str], required: Sequence[str]) -> _Parser:
    parser = _Parser(
        program,
        usage(names, required),
        COMMANDS[command].help,
        examples_of(command, program, names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    sections = {title: parser.add_argument_group(title) for title in titles(names)}
    for name in dict.fromkeys(names):
        option, section = OPTIONS[name], sections[title_of(name)]
        help_text = option.help.replace("%", "%%")
        settings: dict[str, Any] = {"action": "store_true"}
        if option.metavar:
            settings = {"metavar": option.metavar, "type": _checked(option)}
        if option.secret or option.implied:
            settings |= {"nargs": "?", "const": option.implied}
        if option.many:
            settings |= {"nargs": "+", "action": "extend"}
        if option.repeats:
            settings |= {"action": "append"}
        if option.positional:
            nargs = None if name in required else "?"
            section.add_argument(name, help=help_text, nargs=nargs, default=None, **settings)
        else:
            flags = [*filter(None, [option.short]), flag(name)]
            section.add_argument(*flags, help=help_text, required=name in required, **settings)
    sections[title_of("json")].add_argument("-h", "--help", action="help", help="show this page")
    return parser


def parse_options(
    program: str, command: str, names: Sequence[str], argv: Sequence[str], cwd: Path, required: Sequence[str] = ()
) -> Arguments:
    """`program` is what the user typed before them, and `command` says whose help to show."""
    if any(word.partition("=")[0] == "--resume" for word in argv):
        required = ()  # The run knows its category.
    typed = as_typed(program, cwd)
    given, extra = _parser(typed, command, names, required).parse_known_args(argv)
    if extra:
        import difflib

        word = extra[0].partition("=")[0]
        nearest = difflib.get_close_matches(word, [flag(n) for n in names if not OPTIONS[n].positional], n=1)
        guess = f"Did you mean {nearest[0]}? " if nearest else ""
        raise UsageError(f"'{word}' is not an option of `{program}`.", f"{guess}`{typed} --help` lists them.")
    chosen = _with_pasted_variables({name: value for name, value in vars(given).items() if value is not None})
    unset = [name for name in names if OPTIONS[name].from_environment and name not in chosen]
    defaults = {name: _from_environment(name) for name in unset}
    arguments = {name: _settled(value, cwd) for name, value in (defaults | chosen).items() if value is not None}
    _check_together(arguments)
    if "build" in arguments and "src" not in arguments and command in ("repro", "shell") and "tier" not in names:
        raise UsageError("--build applies to the edits of --src.", "Add --src DIR, or leave it out.")
    if arguments.keys() & DeltaOptions.declared():
        arguments.setdefault("tier", "delta")
    if "upstream" in arguments and (folder := user_path(cwd, arguments["upstream"])).is_dir():
        arguments["upstream"] = str(folder)  # So that printed commands work anywhere.
    return arguments


def _with_pasted_variables(given: dict[str, Any]) -> dict[str, Any]:
    """The NAME=value words that start a pasted line mean --env, which has the last word."""
    lines = {name: given[name] if name == "test" else [given[name]] for name in ("test", "command") if name in given}
    pasted: dict[str, str] = {}
    for name, texts in lines.items():
        variables, rests = zip(*map(split_variables, texts), strict=True)
        given[name] = list(rests) if name == "test" else rests[0]
        for key, variable in (item for own in variables for item in by_name(own).items()):
            if pasted.setdefault(key, variable) != variable:
                raise UsageError(f"Two lines set {key} differently.", "Give each of them a command of its own.")
    env = pasted | by_name(given.get("env", ()))
    return given | ({"env": list(env.values())} if env else {})


def _check_together(given: Arguments) -> None:
    if "include" in given and "tier" in given:
        raise UsageError("-i and --tier both say which files to run.", "Leave out one of them.")
    if ("tree" in given) != ("changed" in given) or ("tree" in given and given.keys() & {"base", "sha", "push"}):
        raise UsageError("--tree and --changed go together, in place of --sha and --base.", "Give both, or neither.")
    for_delta = [name for name in DeltaOptions.declared() if name in given]
    if for_delta and ("include" in given or given.get("tier", "delta") not in ("delta", "nightly")):
        raise UsageError(f"{flag(for_delta[0])} applies to the delta tier.", "Leave it out, or use --tier delta.")
    if "webhook_format" in given and "notify_webhook" not in given:
        raise UsageError("--webhook-format sends nothing by itself.", "Add --notify-webhook.")
    if "notify_on" in given and not given.keys() & {"notify_email", "notify_webhook"}:
        raise UsageError("--notify-on sends nothing by itself.", "Add --notify-email or --notify-webhook.")
    if "native_edits" in given and "src" not in given:
        raise UsageError("--native-edits applies to the edits of --src.", "Add --src DIR, or leave it out.")
    if "fail_on_error" in given and "no_fail_on_error" in given:
        raise UsageError("--fail-on-error and --no-fail-on-error contradict each other.", "Leave out one of them.")
    if "untrusted" in given and ("push" in given or given.get("engine") == "host"):
        raise UsageError("Untrusted code is never pushed, and never runs on the host.", "Leave out one of the options.")


def _from_environment(name: str) -> object:
    variable = f"TORCHREPRO_{name.upper()}"
    try:
        return OPTIONS[name].parse(text) if (text := os.environ.get(variable, "").strip()) else None
    except ValueError as error:
        raise UsageError(f"{variable} is not valid: {error}.", f"Unset it, or pass {flag(name)}.") from None


def _settled(value: Any, cwd: Path) -> Any:
    if isinstance(value, Path):
        return user_path(cwd, value)
    return tuple(dict.fromkeys(value)) if isinstance(value, list) else value


def parse_command(argv: Sequence[str], cwd: Path) -> tuple[str, Arguments]:
    if "_ARGCOMPLETE" in os.environ or argv[:1] == ["--completion"]:
        from torchrepro.cli.completion import complete

        complete(lambda name: _parser(name, name, COMMANDS[name].options, ()), cwd)
    if not argv or argv[0] in ("-h", "--help", "--version"):
        print(f"torchrepro {__version__}" if "--version" in argv else overview(as_typed("torchrepro", cwd)))
        raise SystemExit(0 if argv else UsageError.exit_code)
    name, *rest = argv
    if name not in COMMANDS:
        raise UsageError(f"There is no command '{name}'.", suggest(name, COMMANDS))
    command = COMMANDS[name]
    return name, parse_options(f"torchrepro {name}", name, command.options, rest, cwd, command.required)
