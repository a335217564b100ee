"""These are MLIR's flags for printing IR, at the end of a command and around each pass."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mixr.frontend import mlir
from mixr.support.errors import note
from mixr.tools.command import Flags
from mixr.transforms import pipelines


def add_format_flags(flags: Flags) -> None:
    flags.switch(
        "mlir-print-op-generic print-op-generic", "print ops in generic form", dest="generic"
    )
    flags.switch("mlir-print-debuginfo", "print each op's source location", dest="debuginfo")


def add_dump_flags(flags: Flags) -> None:
    for when in "before", "after":
        flags.value(
            f"mlir-print-ir-{when}",
            f"print the module to stderr {when} these passes",
            type=lambda text: [name for name in text.split(",") if name],
            action="extend",
            default=[],
            dest=f"dump_{when}",
            metavar="LIST",
        )
        flags.switch(
            f"mlir-print-ir-{when}-all",
            f"print the module to stderr {when} each pass",
            dest=f"dump_{when}_all",
        )
    flags.switch(
        "mlir-print-ir-after-change",
        "print after a pass only if it changed the module",
        dest="dump_changes",
    )


def read_module(path: str, given: Namespace) -> ModuleOp:
    """Read a module. If locations are to be printed, every one that it has is kept."""
    return mlir.parse(*mlir.read_text(path), keep_all_locations=given.debuginfo)


def print_module(module: ModuleOp, given: Namespace) -> str:
    return mlir.text_of(module, given.generic, given.debuginfo)


class DumpingPassRunner:
    """This runner applies passes, and prints the module around those that the flags name."""

    def __init__(self, given: Namespace, verifies_each: bool):
        self.given, self.verifies_each = given, verifies_each
        for when, names in ("before", given.dump_before), ("after", given.dump_after):
            for name in names:
                if name not in pipelines.PASSES and name not in pipelines.list_pass_names():
                    note(f"-mlir-print-ir-{when}={name} has no effect, since mixr has no such pass")

    def run(self, passes: Sequence[ModulePass], module: ModuleOp) -> None:
        given = self.given
        for each in passes:
            dumps_after = given.dump_after_all or each.name in given.dump_after
            dumps_after = dumps_after or (given.dump_changes and not given.dump_after)
            if given.dump_before_all or each.name in given.dump_before:
                _dump("Before", each, print_module(module, given))
            before = print_module(module, given) if given.dump_changes and dumps_after else None
            pipelines.run([each], module)
            if self.verifies_each:
                mlir.check(module)
            if dumps_after and (after := print_module(module, given)) != before:
                _dump("After", each, after)


def _dump(when: str, around: ModulePass, text: str) -> None:
    title = f"IR Dump {when} {type(around).__name__} ({around.name})"
    print(f"// -----// {title} //----- //\n{text}", file=sys.stderr)
