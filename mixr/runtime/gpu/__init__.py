"""GPUs that are present: their drivers, which ctypes calls, and the device that runs a plan."""

from mixr import targets
from mixr.runtime.gpu.cuda import Cuda
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.hip import Hip

PLATFORMS = {"cuda": Cuda, "hip": Hip}


def find_current_card(platform: str) -> Card | None:
    """The card that the thread is using, or else the first."""
    driver = PLATFORMS[platform].load()
    return driver.get_card() if driver and driver.count_cards() else None


def find_card(target: targets.Target) -> Card | None:
    """The card that is present, if it can run this target's code."""
    card = find_current_card(target.platform) if isinstance(target, targets.Gpu) else None
    return card if card and target.name in card.targets else None


def list_cards() -> list[Card]:
    drivers = filter(None, (platform.load() for platform in PLATFORMS.values()))
    return [
        driver.get_card(ordinal) for driver in drivers for ordinal in range(driver.count_cards())
    ]


def needs_simulation(target: targets.Target) -> bool:
    """Whether its code can only be simulated here."""
    return (
        bool(targets.lacking(target)) if isinstance(target, targets.Cpu) else not find_card(target)
    )
