"""Decide which secrets a step gets.

A secret has three sources: the host's variables that the platform lists under `secrets`, values of --env that look
like secrets, and such values in the config. Records and images hold a placeholder for the last two.
Neither a pull request's code nor the steps of an untrusted record get any of them.
"""

import os
from collections.abc import Mapping

from torchrepro.model.plan import StepKind
from torchrepro.model.variables import OPTION, Placeholder, secret_variables, values_of
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context


def secrets_for(context: Context, kind: StepKind) -> tuple[str, ...]:
    """Name the host's variables that a step of this kind gets, leaving out those that are unset."""
    if context.inherited.foreign:  # An untrusted record chose the steps, or the commit that a bisect compiles.
        return ()
    platform = context.config.platform
    names = {
        "toolchain": tuple(platform.toolchain.secrets.values()),
        "compile": platform.secrets.build,
        "tests": platform.secrets.tests,
    }
    return tuple(name for name in names.get(kind, ()) if os.environ.get(name))


def given_secrets(context: Context, kind: StepKind) -> dict[str, str]:
    """Return the variables of --env that look like secrets. Raises UsageError if the step may not have them."""
    secrets = secret_variables(context.options.env) if kind in ("tests", "command") else {}
    if secrets and not context.is_trusted:
        raise UsageError(
            f"{min(secrets)} looks like a secret, which untrusted code and untrusted records never get.",
            "Leave out that --env.",
        )
    return secrets


def withheld_env(context: Context, env: Mapping[str, str], kind: StepKind = "install") -> dict[str, str]:
    """Look up the values behind the placeholders among a step's variables. Those that this host lacks are left out."""
    given_secrets(context, kind)  # It raises if --env has a secret for an untrusted step.
    given, is_build = values_of(context.options.env), kind == "compile"
    values = {}
    for name, text in env.items():
        placeholder = Placeholder.read(text)
        if placeholder is None:
            continue
        place = placeholder.place
        value = given.get(name) if place == OPTION else context.config.withheld.value(place, name, is_build)
        if value is not None and place != OPTION and not context.is_trusted:
            if context.inherited.foreign and not is_build:  # The step runs without it, and the run says so.
                continue
            raise UsageError(
                f"{name}, under {place} in the config, may be a secret, which untrusted code never gets.",
                "If it is one, move it to `secrets`. If not, list it under public_env.",
            )
        if is_build and (value is None or not placeholder.fits(name, value)):
            raise UsageError(
                f"The image was built with a value of {name} that it does not store, and that the config lacks.",
                f"Set {name} under build.env as it was then.",
            )
        if value is not None:
            values[name] = value
    return values
