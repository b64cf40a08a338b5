"""Every command in a `sh` block of the manual is run as printed, from a clone with nothing installed.

A new command needs nothing here if it starts with `scripts/` and exits 0. Otherwise, add a line to one of the tables
below. The placeholders, such as RUN, and the stand-ins are in conftest.py. test_output.py runs the `console` blocks.
"""

import re
import subprocess

import pytest

from lab import PAGES, ROOT
from projects import FILE, new_project, offline, own
from published_index import reads

# In each table, the first pattern that is found in a command applies.
EXIT_CODES = {
    r"tests-sgpu -- .*--sha (abc123|8658e1d)$": 1,  # That night is red.
    r"tests-sgpu-rtx": 1,
    r"invoke run repro.py --torch 2.13.0": 1,
    r"invoke run --project ~/mine --torch 2.8.0$": 1,
    r"invoke repro (?!.*--src)": 1,  # The checkout has the fix.
    r"^scripts/|^token=\$\(curl |^jq |^export |^eval ": 0,
}
# For where the exit code says too little.
OUTPUTS = {
    r"-s demo": "The demo uses podman.",
    r"tests-sgpu -- .*--sha (abc123|8658e1d)$": "Replaying run",
    r"bisect --good 2.4.0": "First bad release: 2.8.0.",
    r"--project-good": "It is yours",
}
# A block that starts from a script or a project runs for a user who has only that, on releases of the sample.
RELEASES = {"2.13.0": "2.11.0", "2.9.1": "2.9.0"}
# These are only parsed, and a session among them must exist.
NOT_RUN = {
    r"-s selftest": "it would run this test again",
    r"-s lint": "CI runs it before the tests",
    r"-s (benchmark|acceptance)": "it takes many minutes, and a benchmark needs an idle machine",
    r"--slurm": "it needs a cluster, which tests/slurm has",
    r"^aws ": "it needs an AWS account",
    r"^\.ci/": "it installs system packages as root; CI itself starts with it",
    r"/tmp/pins": "it installs the newest version of everything, and rewrites the pins",
}
LANGUAGES = {"sh", "console", "json", "python", "text", "toml", "yaml"}


def fences(page):
    return re.findall(r"^ *```(\S*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands_in(text):
    lines = re.split(r"(?<![\\|&])\n", text)
    return [command for line in lines if (command := re.sub(r"(^|\s)# .*", "", line).strip())]


def first_match(table, command):
    return next((value for pattern, value in table.items() if re.search(pattern, command)), None)


BLOCKS = {
    f"{page.relative_to(ROOT).with_suffix('')}-{number}": commands_in(text)
    for page in PAGES
    for number, text in enumerate((text for language, text in fences(page) if language == "sh"), 1)
}
COMMANDS = [command for block in BLOCKS.values() for command in block]


def test_each_block_says_what_it_holds():
    assert [(page.name, text) for page in PAGES for language, text in fences(page) if language not in LANGUAGES] == []
    assert [name for name, block in BLOCKS.items() if not block] == []


def test_each_command_is_run_or_has_a_reason_and_parses():
    assert [command for command in COMMANDS if first_match(EXIT_CODES | NOT_RUN, command) is None] == []
    subprocess.run(["bash", "-n"], input="\n".join(COMMANDS), text=True, check=True)


def test_the_tables_have_no_spare_line():
    patterns = EXIT_CODES | OUTPUTS | NOT_RUN
    assert [pattern for pattern in patterns if not any(re.search(pattern, command) for command in COMMANDS)] == []


def write_project(folder):
    """Its one test has failed since the commit after v1.2."""
    test = 'from mine import own\ndef test_it(): assert not own("ours")\n'
    project = new_project(folder, {FILE: test, "mine/selfcheck.py": "import torch\n"})
    project.git("tag", "v1.2")
    project.commit(own("ours"))
    return folder


@pytest.mark.xdist_group("reader")
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_the_commands_work_as_printed(reader, block, new_machine, request, tmp_path):
    has_script = any("repro.py" in command for command in block)
    has_project = any("~/mine" in command for command in block)
    placeholders = RELEASES if has_script else reader.placeholders
    if has_project:  # tests/bisect has it in containers, which take longer.
        placeholders = {"~/mine": f"{write_project(tmp_path / 'mine')} --engine=host"}
    # One shell for the block, as a later command may use an earlier one's variable.
    script = ["set -u -o pipefail"]
    for command in block:
        code = first_match(EXIT_CODES, command)
        if first_match(NOT_RUN, command):
            if not command.startswith("scripts/nox "):
                continue
            command, code = command.replace(" ", " --list ", 1), 0
        assert code is not None, f"No table has `{command}`."
        assert not re.search(r"://|\w\.[a-z]{2,3}/", command), f"`{command}` names a host. Use a placeholder."
        command = re.sub(r"\S+", lambda word: str(placeholders.get(word[0], word[0])), command)
        script += [command, f'code=$?; [ $code = {code} ] || {{ echo "Exit code $code, not {code}"; exit 1; }}']

    if any(re.search(r"\bgc\b", command) for command in block):  # It must not see the developer's images.
        machine = new_machine(PATH=reader.env["PATH"])
        machine.own_store()
    elif has_script or has_project:
        request.getfixturevalue("python_image")
        user = request.getfixturevalue("user")
        user.configure(nights="none")
        machine = user.machine
        machine.env |= {"PATH": f"{machine.path / 'bin'}:{reader.env['PATH']}", "TORCHREPRO_UPSTREAM": "no-such-folder"}
        (reader.clone / "repro.py").write_text(reads("a") + "print('WRONG' * value)\nassert not value\n")
        if has_project:
            machine.env |= offline(request.getfixturevalue("wheels"))
    else:
        machine = reader
    output = machine.call("bash", "-xc", "\n".join(script), cwd=reader.clone).output
    for command in block:
        assert (first_match(OUTPUTS, command) or "") in output
