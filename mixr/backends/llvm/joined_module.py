"""Join the LLVM text of several kernels into one module that LLVM's own tools can take.

Each kernel is printed as a module of its own, so their private symbols and attribute groups clash.
Those get the kernel's number. The triple and the processor, which mixr gives to LLVM apart from the
text, are written out.
"""

import re
from collections.abc import Sequence

from llvmlite import binding as llvm

from mixr.backends.llvm.worker import AMD_FEATURES, PTX_VERSION
from mixr.targets import Cpu, Gpu, Target

PRIVATE_SYMBOL = re.compile(r"(?m)^(?:(@[\w.]+) = |define internal \w+ (@[\w.]+))")
STRING_OR_NAME = re.compile(r'"[^"]*"|@[\w.]+|#\d+')


def join_modules(texts: Sequence[str], target: Target) -> str:
    triple, processor, features = _describe_machine(target)
    machine = f'"target-cpu"="{processor}" "target-features"="{features}"'
    lines, metadata = [f'target triple = "{triple}"'], dict[str, None]()
    for number, text in enumerate(texts):
        lines.append("")
        for line in _make_names_unique(text, number).splitlines():
            if line.startswith("!"):  # The module flags are the same for every kernel.
                metadata[line] = None
            elif line.startswith("attributes #"):
                lines.append(f"{line.removesuffix('}')}{machine} }}")
            else:
                is_outer = line.startswith(("@", "define ", "}")) or line.endswith(":")
                lines.append(line if is_outer else f"  {line}")
    return "".join(f"{line}\n" for line in (*lines, *metadata))


def _make_names_unique(text: str, number: int) -> str:
    private = {variable or function for variable, function in PRIVATE_SYMBOL.findall(text)}
    names = {name: f"{name}{number}" for name in private} | {"#0": f"#{number}"}
    return STRING_OR_NAME.sub(lambda found: names.get(found[0], found[0]), text)


def _describe_machine(target: Target) -> tuple[str, str, str]:
    """Return a target's triple, processor and features."""
    if isinstance(target, Gpu):
        if target.platform == "hip":
            return "amdgcn-amd-amdhsa", target.name, AMD_FEATURES
        return "nvptx64-nvidia-cuda", target.name, PTX_VERSION
    assert isinstance(target, Cpu)
    machine, system = target.machine, llvm.get_process_triple().partition("-")[2]
    features = ",".join(f"+{feature}" for feature in machine.features)
    return f"{machine.architecture}-{system}", machine.model, features
