"""Element types go by their MLIR names. One under eight bits takes a byte, as in ml_dtypes.

Here and in the dialects, NumPy is loaded only when values are asked for. It would add a third to
the start of a command that just reads and prints.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from mixr.support.errors import Error
from mixr.support.lazy_fields import cached_property

if TYPE_CHECKING:
    from numpy import dtype


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["float", "signed", "unsigned"]
    bits: int
    numpy_name: str

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> "dtype[Any]":
        import numpy as np

        if hasattr(np, self.numpy_name):
            return np.dtype(self.numpy_name)
        import ml_dtypes  # It takes longer to load than all of mixr.

        return np.dtype(getattr(ml_dtypes, self.numpy_name))

    @cached_property
    def finfo(self) -> Any:
        import numpy as np

        if hasattr(np, self.numpy_name):
            return np.finfo(self.numpy)
        import ml_dtypes

        return ml_dtypes.finfo(self.numpy)

    @cached_property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_unsigned(self) -> bool:
        return self.kind == "unsigned"

    @property
    def is_narrow_float(self) -> bool:
        """This says whether it is a float that is computed in a wider type."""
        return self.is_float and self.bits < 32

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        """The least and the greatest finite value."""
        if self.is_float:
            return float(self.finfo.min), float(self.finfo.max)
        if self.is_unsigned:
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def epsilon(self) -> float:
        return float(self.finfo.eps)

    @property
    def stored(self) -> "DType":
        """The type of a buffer's elements. Below the graph, signs belong to the ops."""
        return self if self.is_float or self is i1 else integer(8 * self.bytes)

    @property
    def computed(self) -> "DType":
        """The type in which a kernel does this type's arithmetic."""
        return f32 if self.is_narrow_float else self.stored


def _list_dtypes() -> dict[str, DType]:
    floats = {
        "f64": (64, "float64"),
        "f32": (32, "float32"),
        "f16": (16, "float16"),
        "bf16": (16, "bfloat16"),
        "f8E4M3FN": (8, "float8_e4m3fn"),
        "f8E4M3FNUZ": (8, "float8_e4m3fnuz"),
        "f8E5M2": (8, "float8_e5m2"),
        "f8E5M2FNUZ": (8, "float8_e5m2fnuz"),
        "f8E8M0FNU": (8, "float8_e8m0fnu"),
        "f4E2M1FN": (4, "float4_e2m1fn"),
    }
    types = [DType(name, "float", bits, host) for name, (bits, host) in floats.items()]
    types.append(DType("i1", "unsigned", 1, "bool_"))
    for bits in 2, 4, 8, 16, 32, 64:
        for prefix in "i", "si":
            types.append(DType(f"{prefix}{bits}", "signed", bits, f"int{bits}"))
        types.append(DType(f"ui{bits}", "unsigned", bits, f"uint{bits}"))
    return {dtype.name: dtype for dtype in types}


DTYPES = _list_dtypes()
f64, f32, f16, bf16 = (DTYPES[name] for name in ("f64", "f32", "f16", "bf16"))
f8e4m3, f8e5m2 = DTYPES["f8E4M3FN"], DTYPES["f8E5M2"]
i1, i8, i16, i32, i64 = (DTYPES[f"i{bits}"] for bits in (1, 8, 16, 32, 64))


def integer(bits: int) -> DType:
    return DTYPES[f"i{bits}"]


def dtype_named(dtype: DType | str) -> DType:
    """Return the type that has an MLIR name. A type stands for itself."""
    if isinstance(dtype, DType):
        return dtype
    if dtype not in DTYPES or dtype == "i1":
        raise Error(f"{dtype!r} is not an element type; use a name such as 'f32' or 'si8'")
    return DTYPES[dtype]
