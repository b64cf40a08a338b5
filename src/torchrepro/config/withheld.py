"""Take the values that may not be stored out of a config, and keep them apart for the steps that run."""

from collections.abc import Callable

from msgspec.structs import replace

from torchrepro.config.schema import Category, Platform, Suite
from torchrepro.model.variables import Placeholder, is_declared_secret, is_harmless
from torchrepro.util.text import without_credentials

_BUILD = "build.env"


class Withheld:
    """It is no struct, so that nothing can encode or print it along with the config."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], str] = {}
        self._words: dict[str, str] = {}

    def word(self, stored: str) -> str:
        """A word of one of the config's commands, with the login and the query that a record or a label lacks."""
        return self._words.get(stored, stored)

    def value(self, place: str, name: str, is_build: bool = False) -> str | None:
        """A record chooses the place, and may not lead a test to a build's value."""
        return self._values.get((place, name)) if (place == _BUILD) == is_build and place != "toolchain.args" else None

    def taken_from(self, platform: Platform, suite: Suite) -> tuple[Platform, Suite]:
        """The two, with placeholders."""

        def taken(place: str, env: dict[str, str], stays: Callable[[str, str], bool] = is_harmless) -> dict[str, str]:
            values = {name: env[name] for name in env if not (name in platform.public_env or stays(name, env[name]))}
            self._values |= {(place, name): value for name, value in values.items()}
            return env | {name: str(Placeholder.of(place, name, value)) for name, value in values.items()}

        def of(categories: dict[str, Category]) -> dict[str, Category]:
            return {
                name: replace(one, env=taken(f"categories.{name}.env", one.env)) for name, one in categories.items()
            }

        commands = [platform.build.command, platform.full_tier_script, suite.external.args if suite.external else ()]
        commands += [category.args for category in suite.categories.values()]
        self._words = {without_credentials(word): word for command in commands for word in command}
        # Build arguments cannot be withheld from an image. A placeholder among them stops its build.
        args = taken("toolchain.args", platform.toolchain.args, lambda name, value: not is_declared_secret(name, value))
        return (
            replace(
                platform,
                env=taken("env", platform.env),
                build=replace(platform.build, env=taken(_BUILD, platform.build.env)),
                toolchain=replace(platform.toolchain, args=args),
                categories=of(platform.categories),
            ),
            replace(suite, env=taken("suite.env", suite.env), categories=of(suite.categories)),
        )
