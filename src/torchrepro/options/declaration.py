"""Declare an option once, for the parser, --help, the `reproduce` line, the replay rule and the reference pages."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from enum import Flag, auto
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from torchrepro.util.text import without_credentials

Parse = Callable[[str], object]


class Effect(Flag):
    """What giving an option does to a test run."""

    NONE = 0
    REPEATED = auto()  # The run's `reproduce` line has it.
    STOPS_REPLAY = auto()  # `test` plans from today's config, and does not replay the registry's record.
    NEEDS_NEW_PLAN = auto()  # It cannot apply to recorded steps, so --replay and --plan refuse it.
    FILTERS = auto()  # The run is filtered, so it is not a full run of its commit.

    PLANS = REPEATED | STOPS_REPLAY | NEEDS_NEW_PLAN
    NARROWS = PLANS | FILTERS


def _show(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


class Option(NamedTuple):
    """One command-line option. Its name is that of the field that declares it."""

    help: str
    metavar: str = ""  # Empty for a switch.
    parse: Parse = str
    effect: Effect = Effect.NONE
    show: Callable[[Any], str] = _show  # The inverse of `parse`.
    short: str = ""
    many: bool = False
    repeats: bool = False  # Like `many`, but each value has a flag of its own, so RUN may follow.
    positional: bool = False
    implied: str = ""  # Its value when the flag stands alone.
    secret: bool = False  # Its value is never quoted, and may be left to the environment.
    from_environment: bool = False  # TORCHREPRO_<NAME> is its default.

    def words(self, name: str, value: Any) -> list[str]:
        """Return the words of a command line that give the option this value."""
        if not self.metavar or self.secret:
            return [flag(name)]
        if self.many:
            return [flag(name), *value]
        if self.repeats:
            return [word for one in value for word in self._replace(repeats=False).words(name, one)]
        text = without_credentials(self.show(value))
        if self.positional:
            return [text]
        return [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]


def declare(default: Any, option: Option) -> Any:
    """Declare a field of a group as an option. The field's name is the option's."""
    return field(default=default, metadata={"option": option})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Frozen:
    """Make each subclass a frozen dataclass. They share these methods, since generating them for each slows --help."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, init=False, eq=False, repr=False)(cls)

    def __init__(self, **values: object) -> None:
        vars(self).update({own.name: values.pop(own.name, own.default) for own in fields(self)})
        if values:
            raise TypeError(f"{type(self).__name__} has no option {min(values)}")

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class Group(_Frozen):
    """Options that are read together. A field is a declared option, or another group.

    A subclass's docstring is its heading in the reference.
    """

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Return the group's options by name, with those of the groups in it."""
        options: dict[str, Option] = {}
        for own in fields(cls):
            options |= own.default.declared() if isinstance(own.default, Group) else {own.name: own.metadata["option"]}
        return options

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Make the group from all the values of a command line, taking only its own."""
        chosen = {own.name: values[own.name] for own in fields(cls) if own.name in values}
        inner = {own.name: own.default.of(values) for own in fields(cls) if isinstance(own.default, Group)}
        return cls(**chosen, **inner)

    def _given(self) -> Iterator[tuple[str, Option, Any]]:
        for own in fields(self):
            value = getattr(self, own.name)
            if isinstance(value, Group):
                yield from value._given()
            elif value != own.default:
                yield own.name, own.metadata["option"], value

    def values(self) -> dict[str, Any]:
        """Return the values that were given, by name."""
        return {name: value for name, _, value in self._given()}

    def given(self, effect: Effect = Effect.NONE) -> list[str]:
        """Return the flags that were given and have this effect."""
        return [flag(name) for name, option, _ in self._given() if effect in option.effect]

    def words(self, *names: str) -> list[str]:
        """Return the words that give the named options their values again. With no name, that is every option."""
        given = (entry for entry in self._given() if not names or entry[0] in names)
        return [word for name, option, value in given for word in option.words(name, value)]

    def repeated(self) -> list[str]:
        """Return this group's part of a `reproduce` line."""
        given = (entry for entry in self._given() if Effect.REPEATED in entry[1].effect)
        return [word for name, option, value in given for word in option.words(name, value)]


def given(effect: Effect, *groups: Group) -> list[str]:
    """Return the flags of these groups that were given and have this effect."""
    return [name for group in groups for name in group.given(effect)]
