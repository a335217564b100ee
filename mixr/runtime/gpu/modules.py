"""Load kernels onto a card, side by side, since NVIDIA's driver assembles PTX as it loads it.

That takes about as long as LLVM does. So on a card that the process already uses, a compile has each
kernel loaded while it schedules the next.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import c_void_p

from mixr import targets
from mixr.backends.machine_code import Kernel, rename_entry
from mixr.runtime.gpu import find_card
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.memory import release_with
from mixr.runtime.resources import Resources
from mixr.support.errors import Error

MAX_LOADERS = 16


class Module:
    """A module is one kernel on a card. It is unloaded when nothing refers to it."""

    def __init__(self, card: Card, kernel: Kernel):
        with card.make_current():
            handle, unload = card.driver.load_in_parallel(kernel.binary)
            release_with(self, card, unload)
            name = kernel.name.encode()
            self.function: c_void_p = card.driver.call_for_result("ModuleGetFunction", handle, name)


def load_kernels(kernels: Sequence[Kernel], card: Card, resources: Resources) -> dict[str, Module]:
    """Return each kernel's module, by its name. Kernels that differ only in their names share one."""
    named, waiting = {kernel.name: kernel for kernel in kernels}, _get_waiting(card, resources)
    codes = {name: _strip_name(kernel) for name, kernel in named.items()}
    distinct = {code: named[name] for name, code in reversed(codes.items())}
    modules = {code: found for code in distinct if (found := waiting.pop(code, None))}
    missing = [code for code in reversed(distinct) if code not in modules]
    with _start_loaders() as pool:
        modules |= zip(missing, pool.map(lambda code: Module(card, distinct[code]), missing))
    return {name: modules[code] for name, code in codes.items()}


@contextmanager
def load_early(
    target: targets.Target, resources: Resources | None
) -> Iterator[Callable[[Kernel], object]]:
    """Yield a function that starts to load a kernel, if the card that would run it is in use."""
    card = resources and find_card(target, resources.ordinal)
    if not resources or not card or not card.driver.should_load_early(card.ordinal):
        yield lambda _: None
        return
    waiting = _get_waiting(card, resources)

    def load(kernel: Kernel) -> None:
        with suppress(Error):  # `load_kernels` tries again, and reports that.
            waiting[_strip_name(kernel)] = Module(card, kernel)

    with _start_loaders() as pool:
        try:
            yield lambda kernel: pool.submit(load, kernel)
        except BaseException:
            pool.shutdown(cancel_futures=True)
            waiting.clear()
            raise


def _get_waiting(card: Card, resources: Resources) -> dict[bytes, Module]:
    """Return the modules that were loaded early, and that no program has taken yet."""
    return resources.get_device_state((Module, card.ordinal), dict[bytes, Module])


def _start_loaders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(targets.count_cores(), MAX_LOADERS))


def _strip_name(kernel: Kernel) -> bytes:
    return rename_entry(kernel.binary, kernel.name, "")
