"""What the commands share: flags as LLVM tools take them, one-line errors, and whole output files."""

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import mixr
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
        """The names of the flags that `parse` last met."""
        self.add_argument("--version", action="version", version=f"mixr {mixr.__version__}")

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message} (see {self.prog} --help)")

    def format_help(self) -> str:
        """A flag of one letter shows one dash, and its help stays in line."""
        text = re.sub(r"(?m)^  --(\w .*?)  ", r"  -\1   ", super().format_help())
        return re.sub(r"--(\w)(?![\w-])", r"-\1", text)

    def value(self, names: str, help: str, **options: Any) -> None:
        self.valued.update(names.split())
        self.add_argument(*(f"--{name}" for name in names.split()), help=help, **options)

    def switch(self, names: str, help: str, **options: Any) -> None:
        self.switches.update(names.split())
        spellings = (f"--{name}" for name in names.split())
        self.add_argument(
            *spellings, help=help, nargs="?", type=_truth, default=False, metavar="=BOOL", **options
        )

    def ignored(self, switches: str = "", values: str = "") -> None:
        """Flags of rocMLIR's that have no meaning here."""
        if switches:
            self.switch(switches, "accepted and ignored", dest="ignored")
        if values:
            self.value(values, "accepted and ignored", dest="ignored", metavar="_")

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
        """Files may stand among the flags. All that follows `--` is a file."""
        spelled, files, tokens = [], [], iter(arguments)
        for token in tokens:
            name, equals, value = token.lstrip("-").partition("=")
            if token == "--":
                files += (f"./{name}" if re.match("-.", name) else name for name in tokens)
            elif not token.startswith("-") or token == "-":
                files.append(token)
            elif name in ("h", "help", "version"):
                spelled.append("--version" if name == "version" else "--help")
            elif name in self.switches and value != "--":
                spelled.append(f"--{name}={value if equals else 'true'}")
            elif name not in self.valued | self.switches:
                self.error(f"unknown flag '{token.partition('=')[0]}'")
            elif (value := value if equals else next(tokens, "--")) != "--":
                spelled.append(f"--{name}={value}")
            else:
                self.error(f"the flag '{token}' needs a value")
        self.written = [word[2:].partition("=")[0] for word in spelled]
        return self.parse_args([*spelled, *files])

    @contextmanager
    def noting_unread(self, given: argparse.Namespace) -> Iterator[argparse.Namespace]:
        """Lend the parsed flags, and then name those that were set but that nothing looked at."""
        read: set[str] = set()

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


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"'{text}' is not true or false")
    return text.lower() in ("true", "1")


def integers(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def input_dim(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, lengths = text.rpartition("=")
    if not name or not all(n.isdecimal() for n in lengths.split("x") if lengths):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=1x3x224x224")
    return name, tuple(int(n) for n in lengths.split("x") if lengths)


def bounds(text: str) -> list[tuple[str, float]]:
    pairs = [item.rpartition("=") for item in text.split(",")]
    try:
        return [(chip or "default", float(value)) for chip, _, value in pairs]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"'{text}' is not of the form 1e-3 or gfx1100=1e-3"
        ) from None


def positive(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d+", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number")
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def command(name: str) -> Callable[[Callable[[list[str]], int]], Callable[..., int]]:
    """Makes a function of the arguments a command that ends with a status, never a traceback."""

    def wrap(body: Callable[[list[str]], int]) -> Callable[..., int]:
        @functools.wraps(body)
        def main(arguments: Sequence[str] | None = None) -> int:
            try:
                return body(list(sys.argv[1:] if arguments is None else arguments))
            except BrokenPipeError:
                raise
            except Exception as fault:
                report(name, as_error(fault))
            return 1

        return main

    return wrap


def as_error(fault: Exception) -> Error:
    if isinstance(fault, Error):
        return fault
    if isinstance(fault, MemoryError | RecursionError):
        return convert_resource_error(fault)
    if isinstance(fault, OSError):
        return Error(describe_os_error(fault), fault.filename and str(fault.filename))
    if os.environ.get("MIXR_TRACEBACK"):
        raise fault
    hint = "this is a bug in mixr; MIXR_TRACEBACK=1 shows where"
    return Error(f"{type(fault).__name__}: {str(fault)[:200]} ({hint})")


def report(name: str, fault: Error) -> None:
    print(
        escape_unprintable(str(fault) if fault.location else f"{name}: error: {fault}"),
        file=sys.stderr,
    )


def write_output(path: str, data: str | bytes) -> None:
    """A file is replaced whole, or not at all. `-` is standard output."""
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        return
    with write_atomically(path) as stream:
        stream.write(data)
