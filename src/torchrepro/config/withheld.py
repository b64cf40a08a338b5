"""Replace a config's possible secrets with placeholders, and keep the real values for the steps that run."""

import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from torchrepro.config.schema import Build, Category, Platform, Suite
from torchrepro.model.variables import Placeholder, is_declared_secret, is_harmless, secret_settings_in, secrets_in
from torchrepro.util.text import without_credentials

_BUILD = "build.env"
_TOOLCHAIN = "toolchain.args"


class Withheld:
    """The values behind a config's placeholders. It is not a struct, so nothing can encode it with the config."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], str] = {}  # By config key and variable name.
        self._words: dict[str, str] = {}  # The words of commands, by their form without a URL's login and query.
        self._arguments: dict[str, str] = {}  # The secrets in commands, by their placeholder.

    def word(self, stored: str) -> str:
        """Restore a word of one of the config's commands from the form that a record or a label holds."""
        word = self._words.get(stored, stored)
        for placeholder, secret in self._arguments.items():
            word = word.replace(placeholder, secret)
        return word

    def secrets_behind(self, command: Sequence[str]) -> list[str]:
        """List the secrets whose placeholders are in the command."""
        return [secret for placeholder, secret in self._arguments.items() if placeholder in " ".join(command)]

    def value(self, place: str, name: str, is_build: bool = False) -> str | None:
        """Look up a withheld variable. A record names the place, so a test is never given a build's value."""
        if place == _TOOLCHAIN or (place == _BUILD) != is_build:
            return None
        return self._values.get((place, name))

    def taken_from(self, platform: Platform, suite: Suite) -> tuple[Platform, Suite]:
        """Take the values out of both, and return them with placeholders."""
        public = platform.public_env
        # Build arguments cannot be withheld from an image. A placeholder among them stops its build.
        args = self._take_env(_TOOLCHAIN, platform.toolchain.args, public, _is_not_declared_secret)
        platform = replace(
            platform,
            env=self._take_env("env", platform.env, public),
            pins={
                name: replace(package, command=self._take_command(f"pins.{name}.command", package.command))
                for name, package in platform.pins.items()
            },
            build=self._take_build(platform.build, public),
            toolchain=replace(platform.toolchain, args=args),
            categories=self._take_categories(platform.categories, public),
            full_tier_script=self._take_command("full_tier_script", platform.full_tier_script),
        )
        external = suite.external
        suite = replace(
            suite,
            env=self._take_env("suite.env", suite.env, public),
            categories=self._take_categories(suite.categories, public),
            external=external and replace(external, args=self._take_command("external.args", external.args)),
        )
        return platform, suite

    def _take_build(self, build: Build, public: Sequence[str]) -> Build:
        return replace(
            build,
            env=self._take_env(_BUILD, build.env, public),
            command=self._take_command("build.command", build.command),
            incremental=self._take_command("build.incremental", build.incremental),
            packages={
                name: replace(package, command=self._take_command(f"build.packages.{name}.command", package.command))
                for name, package in build.packages.items()
            },
        )

    def _take_categories(self, categories: dict[str, Category], public: Sequence[str]) -> dict[str, Category]:
        return {
            name: replace(
                category,
                env=self._take_env(f"categories.{name}.env", category.env, public),
                args=self._take_command(f"categories.{name}.args", category.args),
            )
            for name, category in categories.items()
        }

    def _take_env(
        self, place: str, env: dict[str, str], public: Sequence[str], stays: Callable[[str, str], bool] = is_harmless
    ) -> dict[str, str]:
        stored = dict(env)
        for name, value in env.items():
            if name not in public and not stays(name, value):
                self._values[place, name] = value
                stored[name] = str(Placeholder.of(place, name, value))
        return stored

    def _take_command(self, place: str, command: tuple[str, ...]) -> tuple[str, ...]:
        stored: list[str] = []
        count = 0
        for previous, word in zip(("", *command), command, strict=False):
            hidden = word
            for secret in _secrets_of(word, previous):
                count += 1
                placeholder = str(Placeholder(f"{place}[{count}]", ""))
                self._arguments[placeholder] = secret
                hidden = re.sub(rf"(?<![^=:\s'\"]){re.escape(secret)}(?!\w)", placeholder, hidden)
            self._words[without_credentials(hidden)] = hidden
            stored.append(hidden)
        return tuple(stored)


def _is_not_declared_secret(name: str, value: str) -> bool:
    return not is_declared_secret(name, value)


def _secrets_of(word: str, previous: str) -> list[str]:
    """Find the secrets in a command's word. After a word such as `--token`, all of it is one."""
    plain = without_credentials(word)
    if inside := secrets_in(plain) + secret_settings_in(plain):
        return list(dict.fromkeys(inside))
    return [word] if len(secrets_in(f"{previous} {plain}")) > len(secrets_in(previous)) else []
