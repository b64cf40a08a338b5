"""List the ways in which a replay differs from the run that it replays: in its host, its run and its variables."""

from collections.abc import Iterator

from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.record import Host, InstalledTorch, Record
from torchrepro.model.variables import OPTION, Placeholder, as_stored, plain_variables, values_of
from torchrepro.util.text import first_line
from torchrepro.util.units import plural, show_size
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import PIN
from torchrepro.workspace.secrets import given_secrets, withheld_env


def differences(then: Record, here: Record) -> list[Note]:
    """Compare a replay's record with the original's, and with every host that the original ran on."""
    notes = [Note(line) for host in (then.host, *then.other_hosts) for line in _of_hosts(host, here.host)]
    notes += _of_runs(then, here)
    return list(dict.fromkeys(Note(first_line(text, 400), kind) for text, kind in notes))


def host_differences(then: Host, here: Host) -> list[str]:
    return [first_line(line, 400) for line in _of_hosts(then, here)]


def changed_variables(then: Record, context: Context) -> list[str]:
    """List the steps' variables to which --env or today's config gives another value.

    Secrets are left out here: they are compared by name, with the hosts.
    """
    lines = []
    given = plain_variables(context.options.env)
    by_name = {*(then.host.secrets or ()), *given_secrets(context, "tests")}
    for step in then.steps:
        values = withheld_env(context, step.env | given, step.kind)
        for name, text in (step.env | given).items():
            old = shown = step.env.get(name, "unset")
            if placeholder := Placeholder.read(text):
                text = str(Placeholder.of(placeholder.place, name, values[name])) if name in values else "unset"
                was = Placeholder.read(old)
                if name in values and (was.fits(name, values[name]) if was else old == values[name]):
                    continue
                if name in by_name and (not was or (name not in values and was.place == OPTION)):
                    continue
                if name in values and not was and name in step.env:
                    shown = as_stored(OPTION, name, old)  # An earlier release may have stored a secret.
            if text != old:
                lines.append(f"the variable {name}: {shown} then, {text} here")
    return [first_line(line.replace("\n", " "), 400) for line in dict.fromkeys(lines)]


def _of_hosts(then: Host, here: Host) -> Iterator[str]:
    facts = {
        "GPUs": (_gpus(then), _gpus(here)),
        "GPU driver": (then.driver, here.driver),
        "architecture": (then.machine, here.machine),
        "CPU cores": (then.cpus, here.cpus),
        "memory": (show_size(round(then.memory, -9)), show_size(round(here.memory, -9))),
        "kernel": (then.kernel, here.kernel),
        "engine": (f"{then.engine} {then.engine_version}", f"{here.engine} {here.engine_version}"),
        "rootless": (then.rootless, here.rootless),
        "SELinux": (then.selinux, here.selinux),
        "ulimits": (then.ulimits, here.ulimits),
    }
    yield from (_changed(name, old, new) for name, (old, new) in facts.items() if old != new)
    if lacking := {*then.cpu_features} - {*here.cpu_features}:
        yield f"CPU features: this host lacks {', '.join(sorted(lacking))}"
    if added := {*here.cpu_features} - {*then.cpu_features}:
        yield f"CPU features: this host adds {', '.join(sorted(added))}"
    if then.secrets is not None and {*then.secrets} != {*(here.secrets or ())}:
        yield _changed("secrets", ", ".join(then.secrets), ", ".join(here.secrets or ()))
    yield from _of_variables(then, here)


def _of_variables(then: Host, here: Host) -> Iterator[str]:
    if then.variables is None and not then.isolated:
        yield "variables: that run took the host's, and its record does not say which"
        return
    old, new = values_of(then.variables or ()), values_of(here.variables or ())
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield f"the variable {name}: {old.get(name, 'unset')} then, {new.get(name, 'unset')} here"


def _of_runs(then: Record, here: Record) -> Iterator[Note]:
    old, new = then.image.torch, here.image.torch
    of_torches = list(_of_torches(old, new)) if old and new else []
    if here.image.id and not then.image.is_same(here.image.id, [here.image.digest]):
        if not (old and new and old.kind == new.kind == "environment"):
            yield Note(_changed("image", then.image.id[:12], here.image.id[:12]))
        elif not of_torches:
            yield Note("the environment: its files are not the same, though its versions are")
    yield from map(Note, of_torches)
    before, after = (record.image.layer.get(PIN, "")[-40:-28] for record in (then, here))
    if after and before != after:
        yield Note(_changed("the project's commit", before, after))
    if then.merged_from and (missing := then.shards - len(then.merged_from)):
        text = f"shards: {missing} of that run's {then.shards} left no record, so their tests are left out"
        yield Note(text, NoteKind.MISSING_SHARDS)
    for at_once in sorted({then.side_by_side, *then.earlier_side_by_side} - {here.side_by_side}):
        yield Note(_changed("commands running at once", at_once, here.side_by_side))
    if {step.name for step in then.steps if step.withheld} & {step.name for step in here.steps if not step.withheld}:
        yield Note("commands: that run used a secret, or a URL with a login or a query, which records never store")
    if here.edited:
        yield Note(f"edits: this run has {plural(len(here.edited), 'file')} from --src", NoteKind.OWN_EDITS)
    if then.edited:
        text = f"edits: that run had {plural(len(then.edited), 'file')} from --src, which the record does not hold"
        yield Note(text, NoteKind.ORIGINAL_EDITS)


def _of_torches(then: InstalledTorch, here: InstalledTorch) -> Iterator[str]:
    facts = {"torch": (then.version, here.version), "Python": (then.python, here.python)}
    if then.version == here.version:  # Another torch has other packages, of course.
        before, after = ({*torch.pins, *torch.present} for torch in (then, here))
        facts["packages"] = (", ".join(sorted(before - after)), ", ".join(sorted(after - before)))
    yield from (_changed(name, old, new) for name, (old, new) in facts.items() if old != new)


def _changed(name: str, old: object, new: object) -> str:
    return f"{name}: {_shown(old)} then, {_shown(new)} here"


def _gpus(host: Host) -> str:
    return ", ".join(f"{host.gpus.count(model)} x {model}" for model in dict.fromkeys(host.gpus))


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value or "none")
