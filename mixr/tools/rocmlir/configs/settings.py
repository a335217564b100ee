"""The settings of a line are its flags without their dashes, each with its value as text."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from mixr.support.errors import Error

Settings = dict[str, str]
Choices = Mapping[tuple[str, ...], Sequence[str]]
"""This has the values that a sweep tries for some flags, which all take the same one."""

BOOLEANS = "false", "true"


def pair_words(words: Sequence[str], switches: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag with its value. A switch needs none, but a key gives it one after a space."""
    rest = list(reversed(words))
    while rest:
        flag, equals, value = (word := rest.pop()).partition("=")
        if not flag.startswith("-") or not (name := flag.lstrip("-")):
            raise Error(
                f"expected a flag of a tuning key or of MIOpenDriver, but found '{word[:40]}'"
            )
        has_value = bool(rest) and (not rest[-1].startswith("-") or rest[-1][1:].isdecimal())
        if not equals and not has_value and name not in switches:
            raise Error(f"the flag '{flag[:40]}' needs a value")
        value = value if equals else rest.pop() if has_value else "true"
        yield name, value.lower() if name in switches else value


def add_setting(settings: Settings, name: str, value: str) -> None:
    """Refuse a second value for a flag, as two problems on one line would give."""
    if settings.setdefault(name, value) != value:
        raise Error(f"-{name} is given twice, as '{settings[name][:40]}' and as '{value[:40]}'")


def list_combinations(choices: Choices) -> Iterator[Settings]:
    for values in itertools.product(*choices.values()):
        yield {name: value for names, value in zip(choices, values) for name in names}


def format_settings(settings: Settings) -> list[str]:
    return [f"-{name} {value}" for name, value in settings.items()]
