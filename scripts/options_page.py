#!/usr/bin/env python3
"""Write docs/options.md from the options' declarations."""

import bootstrap

INTRODUCTION = """# Options

This page is written by `scripts/options_page.py` from the declarations in `src/torchrepro/options/`.
[Commands](commands.md) explains how the options work together.

The last column says what an option does to a run of tests. Without any of them, `test` replays the record that the
registry holds for the commit, as [Replay](replay.md) describes.

| Effect | Meaning |
|---|---|
| repeated | The run's `reproduce` line has the option. |
| no replay | `test` plans the tests from today's config, and does not replay a record by itself. |
| new plan | The option cannot apply to recorded steps, so `--replay` and `--plan` refuse it. |
| plans | All three of the above. |
| narrows | As `plans`, and the run is `filtered`: it is no baseline for a whole run, and the HUD refuses it. |
"""


def page() -> str:
    from torchrepro.cli.table import COMMANDS, GROUPS
    from torchrepro.options.declaration import Effect, flag

    whole = {Effect.NARROWS: "narrows", Effect.PLANS: "plans"}
    parts = {Effect.REPEATED: "repeated", Effect.STOPS_REPLAY: "no replay", Effect.NEEDS_NEW_PLAN: "new plan"}
    lines = [INTRODUCTION]
    for group in GROUPS:
        heading = str(group.__doc__).removesuffix(".")
        lines += [f"## {heading}", "", "| Option | Meaning | Commands | Effect |", "|---|---|---|---|"]
        for name, option in group.declared().items():
            usage = option.metavar if option.positional else f"{flag(name)} {option.metavar}".strip()
            spellings = [f"`{usage}{'...' if option.many else ''}`", *([f"`{option.short}`"] if option.short else [])]
            meaning = option.help[0].upper() + option.help[1:]
            if option.repeats:
                meaning += "; may be repeated"
            if option.from_environment:
                meaning += f"; also from `TORCHREPRO_{name.upper()}`"
            commands = ", ".join(f"`{command}`" for command, about in COMMANDS.items() if name in about.options)
            effect = whole.get(option.effect) or ", ".join(
                word for part, word in parts.items() if part in option.effect
            )
            cells = (", ".join(spellings), meaning, commands, effect)
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    bootstrap.enter_script()
    (bootstrap.ROOT / "docs" / "options.md").write_text(page(), encoding="utf-8")
