"""Read a line for MIOpenDriver. A convolution's tuning key is one, and that of conv_gemm is nearly one."""

import re
from collections.abc import Iterator, Sequence

from mixr.support.errors import Error
from mixr.tools.command import Flags
from mixr.tools.rocmlir.configs.settings import (
    BOOLEANS,
    Choices,
    Settings,
    add_setting,
    format_settings,
    pair_words,
)

TYPES = {"conv": "f32", "convfp16": "f16", "convbfp16": "bf16", "convint8": "i8"}
EIGHT_BIT_TYPES = re.compile(r"conv(fp8|bf8|bfp8)(?:_(fp8|bf8))?")
DIRECTIONS = {1: "conv", 2: "conv_bwd_data", 4: "conv_bwd_weight"}
"""These are the bits of `-F`, where 0 stands for all."""
NAMES = {
    "n": "batchsize", "c": "in_channels", "k": "out_channels", "g": "group_count", "F": "forw",
    "H": "in_h", "y": "fil_h", "p": "pad_h", "u": "conv_stride_h", "l": "dilation_h",
    "W": "in_w", "x": "fil_w", "q": "pad_w", "v": "conv_stride_w", "j": "dilation_w",
    "!": "in_d", "@": "fil_d", "$": "pad_d", "#": "conv_stride_d", "^": "dilation_d",
    "Y": "trans_output_pad_h", "X": "trans_output_pad_w", "%": "trans_output_pad_d",
    "f": "fil_layout", "I": "in_layout", "O": "out_layout", "m": "mode", "_": "spatial_dim",
    "b": "bias", "z": "pad_mode", "r": "pad_val", "Z": "tensor_vect", "L": "vector_length",
    "t": "time", "i": "iter", "V": "verify", "w": "wall", "s": "search", "S": "solution",
    "P": "printconv", "C": "verification_cache", "o": "dump_output",
}  # fmt: skip
LETTERS = {name: letter for letter, name in NAMES.items()}
FIXED = {"b": "0", "z": "default", "r": "0", "Z": "0", "L": "1"}
"""mixr takes these flags only with their default values."""
GEMM_FLAGS = "gemmO", "transC", "transO", "perf_config"
TYPE = "type"
"""This setting stands for the line's first word, which is no flag."""


def is_driver_line(words: Sequence[str]) -> bool:
    """Tell such a line by its first word, or by flags that the generator lacks."""
    return words[0].startswith("conv") or not {"-H", "-W", "-F", "--forw"}.isdisjoint(words)


def read_settings(words: Sequence[str], flags: Flags) -> Settings:
    stated = {} if words[0].startswith("-") else {TYPE: _read_type(words[0])}
    for name, value in pair_words(words[len(stated) :], {"transC", "transO"}):
        if (letter := LETTERS.get(name, name)) not in (*NAMES, *GEMM_FLAGS):
            raise Error(f"unknown flag '-{name[:40]}' for a convolution")
        if FIXED.get(letter, value) != value:
            raise Error(f"--{NAMES[letter]} must be {FIXED[letter]}, but is '{value[:40]}'")
        is_type = letter == "t" and not value.isdecimal()  # So it is in the key of conv_gemm.
        add_setting(stated, TYPE if is_type else letter, value)
    return stated


def _read_type(word: str) -> str:
    if found := EIGHT_BIT_TYPES.fullmatch(word):
        of_input = found[1].replace("bfp8", "bf8")
        return f"{found[2] or of_input}_{of_input}"  # The generator names the filter's first.
    if word not in TYPES:
        raise Error(f"'{word[:40]}' is none of the convolutions {', '.join(TYPES)} and convfp8")
    return TYPES[word]


def list_choices(stated: Settings) -> Choices:
    layouts = ("NCDHW", "NDHWC") if _list_axes(stated) == "hwd" else ("NCHW", "NHWC")
    choices = {(TYPE,): [*TYPES.values()], ("F",): [*map(str, DIRECTIONS)], tuple("fIO"): layouts}
    if "gemmO" in stated:
        choices = {(TYPE,): ["f32", "f16", "bf16"], ("f", "I"): layouts}
        choices |= {("transC",): BOOLEANS, ("transO",): BOOLEANS}
    left = {tuple(x for x in names if x not in stated): y for names, y in choices.items()}
    return {names: values for names, values in left.items() if names}


def translate(settings: Settings) -> Iterator[tuple[Settings, Settings]]:
    """Yield the generator's flags for each direction, after `-F` if the line has several."""
    if not 0 <= (bits := _read_number(settings, "forw", 1)) <= 7:
        raise Error(f"-F must be from 0 to 7, but is {bits}")
    if (mode := settings.get("m", "conv")) not in ("conv", "trans"):
        raise Error(f"-m must be conv or trans, but is '{mode[:40]}'")
    flags = _translate_sizes(settings)
    flags |= {name: settings[name] for name in GEMM_FLAGS if name in settings}
    operations = dict(DIRECTIONS)
    if mode == "trans":
        flags |= _transpose(settings, flags)
        operations |= {1: DIRECTIONS[2], 2: DIRECTIONS[1]}
    if "gemmO" in settings:
        if bits != 1 or mode != "conv":
            raise Error("only a forward convolution takes -gemmO")
        operations[1] = "conv_gemm"
    for bit in (bit for bit in DIRECTIONS if bit & (bits or 7)):
        yield {} if bit == bits else {"F": str(bit)}, flags | {"operation": operations[bit]}


def format_line(words: Sequence[str], added: Settings) -> str:
    """Return the line with these settings, which replace any that it has."""
    line, rest = " ".join(words), {name: x for name, x in added.items() if name != TYPE}
    if "F" in rest:
        line = re.sub(r" ?(?<!\S)(-F|--forw)[ =]\d+", "", line).strip()
    first = [name for name, dtype in TYPES.items() if dtype == added.get(TYPE)]
    return " ".join([*first, line, *format_settings(rest)])


def _list_axes(settings: Settings) -> str:
    count = settings.get("_", "3" if "!" in settings else "2")
    if count not in ("2", "3"):
        raise Error(f"--spatial_dim must be 2 or 3, but is '{count[:40]}'")
    return "hwd"[: int(count)]


def _read_number(settings: Settings, name: str, default: int | None = None) -> int:
    if (text := settings.get(LETTERS[name])) is None:
        if default is None:
            raise Error(f"this convolution needs -{LETTERS[name]} (--{name})")
        return default
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise Error(f"-{LETTERS[name]} must be a whole number, but is '{text[:40]}'")
    return int(text)


def _translate_sizes(settings: Settings) -> Settings:
    sizes = {x: _read_number(settings, x) for x in ("batchsize", "in_channels", "out_channels")}
    sizes["groupsize"] = _read_number(settings, "group_count", 1)
    for a in _list_axes(settings):
        sizes |= {x: _read_number(settings, x) for x in (f"in_{a}", f"fil_{a}")}
        sizes |= {x: _read_number(settings, x, 1) for x in (f"conv_stride_{a}", f"dilation_{a}")}
        sizes[f"padding_{a}"] = _read_number(settings, f"pad_{a}", 0)
    flags = {name: str(size) for name, size in sizes.items()}
    usual = "NCDHW" if "in_d" in sizes else "NCHW"
    flags["fil_layout"] = settings.get("f", usual).lower().replace("n", "k")
    flags["in_layout"] = settings.get("I", usual).lower()
    if "gemmO" not in settings:
        flags["out_layout"] = settings.get("O", usual).lower()
    return flags | {"t": settings.get(TYPE, "f32")}


def _transpose(settings: Settings, flags: Settings) -> Settings:
    """Return the sizes of the convolution whose input is a transposed convolution's output."""
    pairs = ("in_channels", "out_channels"), ("in_layout", "out_layout")
    changed = {a: flags.get(b, "nchw") for pair in pairs for a, b in (pair, pair[::-1])}
    for a in _list_axes(settings):
        names = "in", "fil", "conv_stride", "dilation", "padding"
        n, taps, stride, dilation, padding = (int(flags[f"{name}_{a}"]) for name in names)
        if (extra := _read_number(settings, f"trans_output_pad_{a}", 0)) >= stride > 0:
            raise Error(f"--trans_output_pad_{a} {extra} must be less than the stride")
        length = (n - 1) * stride + dilation * (taps - 1) + 1 - 2 * padding + extra
        changed[f"in_{a}"] = str(length)
    return changed
