"""Turn a command line into checked values, for the script, invoke and nox alike."""

import argparse
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from torchrepro import __version__
from torchrepro.cli.help import as_typed, examples_of, overview, title_of, titles, usage
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.model.variables import by_name, secrets_in, split_variables
from torchrepro.options.declaration import Option, Parse, flag
from torchrepro.options.project import lasting, split_revision
from torchrepro.options.testing import DeltaOptions
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.masking import without_tokens
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials

Arguments = dict[str, Any]  # By option name. Each group takes its own from them.
_NOT_WITH_TORCH = ("sha", "image", "build", "wheel", "push", "untrusted", "plan", "slurm")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.", f"`{self.prog} --help-all` lists the options.")


def _checked(option: Option) -> Parse:
    """Wrap an option's parser, so that its error quotes the value unless that may hold a secret."""

    def check(text: str) -> object:
        try:
            return option.parse(text)
        except ValueError as error:
            harmless = without_tokens(text.partition("=")[0]) if option is OPTIONS["env"] else without_credentials(text)
            may_hold_secret = option.secret or secrets_in(harmless) or re.search(r"(^|\s)[A-Za-z_]\w*=", harmless)
            shown = "the value" if may_hold_secret else repr(harmless[:80])
            raise argparse.ArgumentTypeError(f"{shown} is not valid: {error}") from None

    return check


class _ShortHelp(argparse.Action):
    """--help, whose page is that of a parser with only the common options. `const` makes that parser."""

    def __call__(self, *_: object, **__: object) -> NoReturn:
        self.const().print_help()
        raise SystemExit(0)


def parser_of(
    program: str, command: str, names: Sequence[str], required: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Return the parser of these options. Its own page is that of --help-all."""
    parser = _empty_parser(program, command, names, required)
    sections = {title: parser.add_argument_group(title) for title in titles(names)}
    for name in dict.fromkeys(names):
        _add_option(sections[title_of(name)], name, name in required)
    short = partial(_short_parser, program, command, names, required)
    last = sections[title_of("json")]
    last.add_argument("-h", "--help", action=_ShortHelp, nargs=0, const=short, help="show the common options")
    last.add_argument("--help-all", action="help", help="show this page")
    return parser


def _short_parser(program: str, command: str, names: Sequence[str], required: Sequence[str]) -> _Parser:
    parser = _empty_parser(program, command, names, required)
    shown = [name for name in COMMANDS[command].common if name in names]
    hidden = len({*names} - {*shown})
    section = parser.add_argument_group("Common options" if hidden else "Options")
    for name in shown:
        _add_option(section, name, name in required)
    if hidden:
        parser.epilog = f"{parser.epilog}\n\n`{program} --help-all` shows all {len(shown) + hidden} options."
    return parser


def _empty_parser(program: str, command: str, names: Sequence[str], required: Sequence[str]) -> _Parser:
    return _Parser(
        program,
        usage(names, required),
        COMMANDS[command].help,
        examples_of(command, program, names),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )


def _add_option(section: argparse._ArgumentGroup, name: str, is_required: bool) -> None:
    option = OPTIONS[name]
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
        section.add_argument(name, help=help_text, nargs=None if is_required else "?", default=None, **settings)
    else:
        flags = [option.short, flag(name)] if option.short else [flag(name)]
        section.add_argument(*flags, help=help_text, required=is_required, **settings)


def parse_options(
    program: str, command: str, names: Sequence[str], argv: Sequence[str], cwd: Path, required: Sequence[str] = ()
) -> Arguments:
    """Return the checked values of the options in `argv`, which may be any of `names`.

    `program` is what the user typed before them, and `command` says whose help to show.
    """
    if any(word.partition("=")[0] in ("--resume", "--project") for word in argv):
        required = ()  # The run knows its category, and a project has a default.
    typed = as_typed(program, cwd)
    given, extra = parser_of(typed, command, names, required).parse_known_args(argv)
    if extra:
        word = extra[0].partition("=")[0]
        fix = f"{_guess(word, names)}`{typed} --help-all` lists the options."
        raise UsageError(f"'{word}' is not an option of `{program}`.", fix)
    chosen = _with_pasted_variables({name: value for name, value in vars(given).items() if value is not None})
    unset = [name for name in names if OPTIONS[name].from_environment and name not in chosen]
    defaults = {name: _from_environment(name) for name in unset}
    arguments = {name: _normalized(value, cwd) for name, value in (defaults | chosen).items() if value is not None}
    _check_together(arguments)
    for_torch = [name for name in ("python", "pip") if name in arguments and command not in ("run", "bisect")]
    if for_torch and "torch" not in arguments and "project" not in arguments:
        raise UsageError(f"{flag(for_torch[0])} applies to --torch.", "Add --torch, or leave it out.")
    if "build" in arguments and "src" not in arguments and command in ("repro", "shell") and "tier" not in names:
        raise UsageError("--build applies to the edits of --src.", "Add --src DIR, or leave it out.")
    is_alone = command in ("test", "nightly") and {*names} <= {*COMMANDS[command].options}  # Or it may be `select`'s.
    if "shards" in arguments and "slurm" not in arguments and is_alone:
        raise UsageError(
            "--shards runs all the shards as Slurm jobs.", "Add --slurm, or run one part with --shard I/N."
        )
    if arguments.keys() & DeltaOptions.declared():
        arguments.setdefault("tier", "delta")
    if "upstream" in arguments and user_path(cwd, arguments["upstream"]).is_dir():
        arguments["upstream"] = str(user_path(cwd, arguments["upstream"]))  # So that printed commands work anywhere.
    if "project" in arguments:
        arguments["project"] = lasting(arguments["project"], cwd)
        if "on" in arguments and Path(split_revision(arguments["project"])[0]).is_dir():
            raise UsageError("--on does not send a project's folder.", "Push it, and give --project its URL#BRANCH.")
    if "patch" in arguments:
        paths = {name: user_path(cwd, name) for name in arguments["patch"]}
        arguments["patch"] = tuple(str(path) if path.is_file() else name for name, path in paths.items())
    return arguments


def _guess(word: str, names: Sequence[str]) -> str:
    """Say what the user may have meant by a word that is none of these options."""
    import difflib

    if "include" in names and word == "--test":
        return "Choose files with -i, and their tests with -k. "
    if "include" in names and not word.startswith("-") and "test_" in word:
        return "Test files go after -i. "
    if "script_file" in names and (word == "--" or not word.startswith("-")):
        return "For a script with arguments, give --command 'python repro.py ARGUMENTS' --file repro.py. "
    nearest = difflib.get_close_matches(word, [flag(name) for name in names if not OPTIONS[name].positional], n=1)
    return f"Did you mean {nearest[0]}? " if nearest else ""


def _with_pasted_variables(given: dict[str, Any]) -> dict[str, Any]:
    """Move the NAME=value words at the start of a pasted --test or --command into --env, whose own values win."""
    pasted: dict[str, str] = {}

    def without_variables(line: str) -> str:
        variables, rest = split_variables(line)
        for key, variable in by_name(variables).items():
            if pasted.setdefault(key, variable) != variable:
                raise UsageError(f"Two lines set {key} differently.", "Give each of them a command of its own.")
        return rest

    if "test" in given:
        given["test"] = [without_variables(line) for line in given["test"]]
    if "command" in given:
        given["command"] = without_variables(given["command"])
    env = pasted | by_name(given.get("env", ()))
    return given | ({"env": list(env.values())} if env else {})


def _check_together(given: Arguments) -> None:
    """Refuse options that contradict each other, or that lack one which they need."""
    if "include" in given and "tier" in given:
        raise UsageError(
            "-i and --tier both say which files to run.", "Leave out one. A nox session may bring its own."
        )
    if ("tree" in given) != ("changed" in given) or ("tree" in given and given.keys() & {"base", "sha", "push"}):
        raise UsageError("--tree and --changed go together, in place of --sha and --base.", "Give both, or neither.")
    for_delta = [name for name in DeltaOptions.declared() if name in given]
    if for_delta and ("include" in given or given.get("tier", "delta") not in ("delta", "nightly")):
        raise UsageError(f"{flag(for_delta[0])} applies to the delta tier.", "Leave it out, or use --tier delta.")
    if other := "torch" in given and next((name for name in _NOT_WITH_TORCH if name in given), None):
        raise UsageError(f"--torch and {flag(other)} do not go together.", "Leave out one of them.")
    if "bad_if" in given and ("metric" in given or not given.keys() & {"script", "script_file", "command"}):
        raise UsageError("--bad-if judges your own script or command, with no --metric.", "Give one, or leave it out.")
    if "sbatch" in given and "slurm" not in given:
        raise UsageError("--sbatch submits nothing by itself.", "Add --slurm.")
    if "webhook_format" in given and "notify_webhook" not in given:
        raise UsageError("--webhook-format sends nothing by itself.", "Add --notify-webhook.")
    if "notify_on" in given and not given.keys() & {"notify_email", "notify_webhook"}:
        raise UsageError("--notify-on sends nothing by itself.", "Add --notify-email or --notify-webhook.")
    finished = [name for name in ("torch", "image", "good_image", "bad_image", "src") if name in given]
    if "patch" in given and finished:
        cause = f"--patch goes on a commit that is built, so it cannot go with {flag(finished[0])}."
        raise UsageError(cause, "Name a commit, or leave out --patch.")
    if "native_edits" in given and "src" not in given:
        raise UsageError("--native-edits applies to the edits of --src.", "Add --src DIR, or leave it out.")
    if "fail_on_error" in given and "no_fail_on_error" in given:
        raise UsageError("--fail-on-error and --no-fail-on-error contradict each other.", "Leave out one of them.")
    if "untrusted" in given and ("push" in given or given.get("engine") == "host"):
        raise UsageError("Untrusted code is never pushed, and never runs on the host.", "Leave out one of the options.")


def _from_environment(name: str) -> object:
    variable = f"TORCHREPRO_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    try:
        return OPTIONS[name].parse(text) if text else None
    except ValueError as error:
        raise UsageError(f"{variable} is not valid: {error}.", f"Unset it, or pass {flag(name)}.") from None


def _normalized(value: Any, cwd: Path) -> Any:
    """Make a path absolute, and turn a list into a tuple without repeats."""
    if isinstance(value, Path):
        return user_path(cwd, value)
    return tuple(dict.fromkeys(value)) if isinstance(value, list) else value


def parse_command(argv: Sequence[str], cwd: Path) -> tuple[str, Arguments]:
    """Return the command that a line names, and its arguments."""
    if not argv or argv[0] in ("-h", "--help", "--help-all", "--version"):
        print(f"torchrepro {__version__}" if "--version" in argv else overview(as_typed("torchrepro", cwd)))
        raise SystemExit(0 if argv else UsageError.exit_code)
    name, *rest = argv
    if name not in COMMANDS:
        raise UsageError(f"There is no command '{name}'.", suggest(name, COMMANDS))
    command = COMMANDS[name]
    return name, parse_options(f"torchrepro {name}", name, command.options, rest, cwd, command.required)
