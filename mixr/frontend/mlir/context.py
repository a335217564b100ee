"""The context knows the dialects that mixr reads: its own, a few upstream ones, and plug-ins'."""

from functools import cache
from typing import Any

from xdsl.context import Context
from xdsl.dialects import builtin, func
from xdsl.ir import Attribute, Dialect, Operation

from mixr import plugins
from mixr.dialects import arithmetic, control, host, kernel, mhal, migraphx, simt, upstream

DIALECTS = (
    builtin.Builtin,
    func.Func,
    upstream.Scf,
    upstream.MemRef,
    upstream.Arith,
    upstream.Math,
    arithmetic.Vector,
    migraphx.MIGraphX,
    control.Control,
    kernel.Kernel,
    simt.Simt,
    host.Host,
    mhal.Mhal,
)


class _Context(Context):
    """This context loads a plug-in's dialect when it is first named.

    The attributes and types of unknown dialects, such as rocMLIR's chip features, are kept as text.
    """

    def get_optional_dialect(self, name: str) -> Dialect | None:
        if name not in self.registered_dialect_names and (found := plugins.find_dialect(name)):
            self.load_dialect(found)
        return super().get_optional_dialect(name)

    def _has_unknown_dialect(self, name: str) -> bool:
        return "." in name and self.get_optional_dialect(name.partition(".")[0]) is None

    def _get_known_op(self, name: str) -> type[Operation] | None:
        return None if self._has_unknown_dialect(name) else super()._get_known_op(name)

    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        found = None if self._has_unknown_dialect(name) else super().get_optional_attr(name)
        return _make_opaque(name, is_type=False) if found is None and "." in name else found

    def get_optional_type(self, name: str) -> Any:
        if self._has_unknown_dialect(name):
            return _make_opaque(name, is_type=True)
        return super().get_optional_type(name)


@cache
def _make_opaque(name: str, is_type: bool) -> type[Attribute]:
    return builtin.UnregisteredAttr.with_name_and_type(name, is_type)


def make_context() -> Context:
    """Return a new context, so that what one pass or plug-in loads into it reaches no other."""
    result = _Context()
    for dialect in DIALECTS:
        result.load_dialect(dialect)
    return result
