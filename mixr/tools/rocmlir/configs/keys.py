"""Read the tuning key of a GEMM, of two GEMMs or of an attention. It has the generator's own flags."""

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

FLOATS = "f32", "f16", "bf16"
SWEEPS = {
    "gemm": ((*FLOATS, "i8"), "AB"),
    "gemm_gemm": (FLOATS, "ABCO"),
    "attention": ((*FLOATS, "i8"), "QKVO"),
}
"""Each operation has its types, and the matrices that may be transposed."""


def read_settings(words: Sequence[str], flags: Flags) -> Settings:
    stated = Settings()
    for name, value in pair_words(words, flags.switches):
        if name not in flags.valued | flags.switches:
            raise Error(f"unknown flag '-{name[:40]}'")
        add_setting(stated, name, value)
    if "op" in stated:
        stated["operation"] = stated.pop("op")
    if any(name.startswith("seq_len") for name in stated):
        implied = "attention"
    elif "batchsize" in stated:
        implied = "conv_gemm" if "gemmO" in stated else "conv"
    else:
        implied = "gemm_gemm" if "gemmO" in stated else "gemm"
    return {"operation": implied} | stated


def list_choices(stated: Settings) -> Choices:
    types, matrices = SWEEPS.get(stated["operation"], (FLOATS, ""))
    if stated.get("scaledGemm") == "true":
        types = ("f4E2M1FN",)
    choices = {"t": types} | {f"trans{name}": BOOLEANS for name in matrices}
    given = {*stated, "t"} if "dtype" in stated else stated
    return {(name,): values for name, values in choices.items() if name not in given}


def translate(settings: Settings) -> Iterator[tuple[Settings, Settings]]:
    yield {}, settings


def format_line(words: Sequence[str], added: Settings) -> str:
    return " ".join([*format_settings(added), *words])
