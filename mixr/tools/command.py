"""The commands share flags as LLVM tools take them, one-line errors, and whole output files."""

import argparse
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import mixr
from mixr import plugins
from mixr.support import limits
from mixr.support.errors import (
    Error,
    convert_resource_error,
    describe_os_error,
    escape_unprintable,
    note,
)
from mixr.support.files import write_atomically


class Flags(argparse.ArgumentParser):
    """A long flag takes one or two dashes, and its value after `=` or a space.

    A switch takes a value only after `=`, as in `-transA=false`.
    """

    def __init__(self, prog: str, description: str, **options: Any):
        super().__init__(prog, description=description, allow_abbrev=False, **options)
        self.switches: set[str] = set()
        self.valued: set[str] = set()
        self.written: list[str] = []
        """These are the names of the flags that `parse` last met."""
        self.add_argument("--version", action="version", version=f"mixr {mixr.__version__}")

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message} (see {self.prog} --help)")

    def format_help(self) -> str:
        """Show a flag of one letter with one dash, and keep its help in line."""
        text = re.sub(r"(?m)^  --(\w .*?)  ", r"  -\1   ", super().format_help())
        return re.sub(r"--(\w)(?![\w-])", r"-\1", text)

    def value(self, names: str, help: str, **options: Any) -> None:
        self.valued.update(names.split())
        self.add_argument(*(f"--{name}" for name in names.split()), help=help, **options)

    def repeatable(self, names: str, help: str, **options: Any) -> None:
        """Add a flag whose values collect in a list."""
        self.value(names, help, action="append", default=[], **options)

    def switch(self, names: str, help: str, **options: Any) -> None:
        self.switches.update(names.split())
        spellings = (f"--{name}" for name in names.split())
        self.add_argument(
            *spellings,
            help=help,
            nargs="?",
            type=_parse_bool,
            default=False,
            metavar="=BOOL",
            **options,
        )

    def ignored(self, switches: str = "", values: str = "") -> None:
        """Accept flags of rocMLIR's that have no meaning here."""
        if switches:
            self.switch(switches, "accepted and ignored", dest="ignored")
        if values:
            self.value(values, "accepted and ignored", dest="ignored", metavar="_")

    def plugins(self) -> None:
        """Add --load. `parse` loads the files, since they may add flags."""
        help = "register the passes and dialects that this Python file defines (repeatable)"
        self.repeatable("load", help, metavar="FILE.py")

    def dims(self) -> None:
        help = "an open axis's range, as in length=1:512 or length=1:128:512, or a size: length=77"
        self.repeatable("dim", help, type=parse_dim, metavar="NAME=LOW:HIGH")

    def files(self, default_input: str | None = "-") -> None:
        self.add_argument(
            "input", nargs="?", default=default_input, help="a file, or - for standard input"
        )
        self.value(
            "o",
            "output file (default: standard output)",
            dest="output",
            default="-",
            metavar="FILE",
        )

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parse a command line. Files may stand among the flags, and all that follows `--` is one."""
        settings, files, tokens = list[tuple[str, str | None]](), [], iter(arguments)
        for token in tokens:
            flag, equals, value = token.partition("=")
            if token == "--":
                files += (f"./{name}" if re.match("-.", name) else name for name in tokens)
            elif not token.startswith("-") or token == "-":
                files.append(token)
            else:
                if not equals:
                    value = next(tokens, "--") if flag.lstrip("-") in self.valued else None
                if value == "--":
                    self.error(f"the flag '{token}' needs a value")
                settings.append((flag, value))
        for flag, path in settings:
            if flag.lstrip("-") == "load" and "load" in self.valued:
                from mixr.transforms.pipelines import load_plugin

                load_plugin(path or "")
        spelled = [self.spell(flag, value) for flag, value in settings]
        self.written = [word[2:].partition("=")[0] for word in spelled]
        return self.parse_args([*spelled, *files])

    def spell(self, flag: str, value: str | None) -> str:
        """Return a flag and its value as argparse takes them."""
        name = flag.lstrip("-")
        if name in ("h", "help", "version"):
            return "--version" if name == "version" else "--help"
        if name not in self.valued | self.switches:
            self.error(f"unknown flag '{flag}'")
        return f"--{name}={'true' if value is None else value}"

    @contextmanager
    def note_unread(self, given: argparse.Namespace) -> Iterator[argparse.Namespace]:
        """Lend the parsed flags, and then name those that were set but that nothing looked at."""
        read = {"load"}

        class Watched(argparse.Namespace):
            def __getattr__(self, name: str) -> Any:
                read.add(name)
                return getattr(given, name)

        yield Watched()
        dests = {name: self._option_string_actions[f"--{name}"].dest for name in self.written}
        unread = [
            f"-{name}"
            for name, dest in dests.items()
            if dest not in read and getattr(given, dest) != self.get_default(dest)
        ]
        if unread:
            note(f"{', '.join(unread)} {'have' if unread[1:] else 'has'} no effect here")


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"'{text}' is not true or false")
    return text.lower() in ("true", "1")


def parse_integers(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def parse_input_dim(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, lengths = text.rpartition("=")
    if not name or not all(n.isdecimal() for n in lengths.split("x") if lengths):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=1x3x224x224")
    return name, tuple(int(n) for n in lengths.split("x") if lengths)


def parse_dim(text: str) -> tuple[str, tuple[int, ...]]:
    """Parse the name of an axis, with one length or with a range."""
    name, _, listed = text.rpartition("=")
    if not name or not re.fullmatch(r"[0-9]{1,13}(:[0-9]{1,13}){0,2}", listed):
        forms = "NAME=LOW:HIGH, NAME=LOW:TYPICAL:HIGH or NAME=N"
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form {forms}")
    numbers = tuple(map(int, listed.split(":")))
    if list(numbers) != sorted(numbers):
        raise argparse.ArgumentTypeError(f"the numbers of '{text}' must not fall")
    if numbers[-1] > limits.ELEMENTS.maximum or (len(numbers) > 1 and not numbers[-1]):
        raise argparse.ArgumentTypeError(f"'{text}' must end between 1 and 2^40")
    return name, numbers


def parse_bounds(text: str) -> list[tuple[str, float]]:
    pairs = [item.rpartition("=") for item in text.split(",")]
    try:
        return [(chip or "default", float(value)) for chip, _, value in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not of the form 1e-3 or gfx1100=1e-3"
        ) from None


def parse_positive(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d+", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def command(name: str) -> Callable[[Callable[[list[str]], int]], Callable[..., int]]:
    """Turn a function of the arguments into a command that ends with a status, never a traceback."""

    def wrap(body: Callable[[list[str]], int]) -> Callable[..., int]:
        @functools.wraps(body)
        def main(arguments: Sequence[str] | None = None) -> int:
            try:
                with plugins.unload_on_exit(), plugins.report_errors():
                    return body(list(sys.argv[1:] if arguments is None else arguments))
            except BrokenPipeError:
                raise
            except Exception as error:
                print_error(name, as_error(error))
            return 1

        return main

    return wrap


def as_error(error: Exception) -> Error:
    """Return the message for any exception. One that mixr did not foresee is called its bug."""
    if isinstance(error, Error):
        if error.__cause__ and os.environ.get("MIXR_TRACEBACK"):  # A plug-in's exception, often.
            traceback.print_exception(error.__cause__)
        return error
    if isinstance(error, MemoryError | RecursionError):
        return convert_resource_error(error)
    if isinstance(error, OSError):
        return Error(describe_os_error(error), error.filename and str(error.filename))
    if os.environ.get("MIXR_TRACEBACK"):
        raise error
    hint = "this is a bug in mixr; MIXR_TRACEBACK=1 shows where"
    return Error(f"{type(error).__name__}: {str(error)[:200]} ({hint})")


def print_error(command_name: str, error: Error) -> None:
    message = str(error) if error.location else f"{command_name}: error: {error}"
    print(escape_unprintable(message), file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    """Return a count and its noun, as in '1 kernel' or '2 kernels'."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def write_output(path: str, data: str | bytes) -> None:
    """Replace a file whole, or not at all. `-` is standard output."""
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        return
    with write_atomically(path) as stream:
        stream.write(data)
