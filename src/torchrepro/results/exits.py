"""Tell from a test command's output that its tests have ended, so that only the exit of its process is left."""

import re

# Stored records hold this, so it must not change.
HUNG_AT_EXIT = "The tests ended, but their process did not exit."

_SUMMARY_OR_MORE = re.compile(
    r"^(?:(?P<summary>(?:=+ )?(?:\d+ \w+|no tests ran).* in [\d.]+s\b)"
    # What run_test.py and pytest print as they go on.
    r"|Executing \[|Got exit code |Running \S+ |Finished |torchrepro: |Test results will be "
    r"|.*test session starts|\S+\.py::)",
    re.MULTILINE,
)


def is_at_exit(output: str, was_at_exit: bool = False) -> bool:
    """Tell whether pytest's summary is the last sign of progress. `was_at_exit` is the answer for earlier output."""
    signs = _SUMMARY_OR_MORE.findall(output)
    return bool(signs[-1]) if signs else was_at_exit
