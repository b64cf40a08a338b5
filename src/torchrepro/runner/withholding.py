"""Split a step that needs secrets into the form that is recorded and the form that runs."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from torchrepro.engine.base import Placement
from torchrepro.model.plan import Step
from torchrepro.model.variables import OPTION, Placeholder, is_declared_secret, needs_masking, secrets_in
from torchrepro.util.errors import UsageError
from torchrepro.util.text import credentials_in, without_credentials, without_logins
from torchrepro.workspace.context import Context
from torchrepro.workspace.secrets import withheld_env


@dataclass(frozen=True)
class StepForms:
    """A step as it is stored, the same step as it runs, and the secrets that lie between them."""

    stored: Step
    runnable: Step
    values: dict[str, str]  # The variables that reach it through its environment, and not its command line.
    arguments: list[str]  # The secrets that the config spells out in its command.

    @classmethod
    def of(cls, context: Context, step: Step) -> "StepForms":
        # Records and images of earlier releases can hold secrets, which their replays must not store again.
        public = context.config.platform.public_env
        old = {
            name: value
            for name, value in step.env.items()
            if name not in public and is_declared_secret(name, value) and not Placeholder.read(value)
        }
        env = step.env | {name: str(Placeholder.of(OPTION, name, value)) for name, value in old.items()}
        withheld = context.config.withheld
        arguments = withheld.secrets_behind(step.argv)
        has_secret = arguments or any(without_logins(word) != word for word in step.argv)
        if has_secret and context.options.untrusted:
            raise UsageError(
                f"The command of the step {step.name} spells out a secret, which untrusted code never gets.",
                "Take it out of the config's command, and pass it through a variable under `secrets`.",
            )
        argv = tuple(map(withheld.word, step.argv)) if context.is_trusted else step.argv
        return cls(
            replace(step, env=env, argv=tuple(map(without_credentials, step.argv))),
            replace(step, env={name: value for name, value in env.items() if not Placeholder.read(value)}, argv=argv),
            old | withheld_env(context, step.env, step.kind),
            arguments,
        )

    @property
    def shown(self) -> Step:
        """Return the runnable step with the stored one's arguments, for the command line that is printed."""
        return replace(self.runnable, argv=self.stored.argv)

    @property
    def lacking(self) -> list[str]:
        """List the variables that the step should have, and that this host has no value for."""
        return [name for name in self.stored.env if name not in self.runnable.env and name not in self.values]

    @property
    def secrets(self) -> list[str]:
        """List what to mask in the step's output."""
        in_command = (part for word in self.runnable.argv for part in credentials_in(word))
        values = [value for name, value in self.values.items() if needs_masking(name, value)]
        return [*values, *(part for value in values for part in secrets_in(value)), *in_command, *self.arguments]

    def placed(self, placement: Placement) -> Placement:
        """Add the withheld variables to the step's placement."""
        return dataclasses.replace(placement, given_secrets=self.values)
