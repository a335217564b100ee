"""GPUs that are present: their drivers, which ctypes calls, and the device that runs a plan."""

from mixr import targets
from mixr.runtime.gpu.cuda import Cuda
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.hip import Hip

PLATFORMS = {"cuda": Cuda, "hip": Hip}


def present_card(platform: str) -> Card | None:
    """The card that the thread is using, or else the first."""
    driver = PLATFORMS[platform].loaded()
    return driver.card() if driver and driver.count() else None


def card_for(target: targets.Target) -> Card | None:
    """The card that is present, if it can run this target's code."""
    card = present_card(target.platform) if isinstance(target, targets.Gpu) else None
    return card if card and target.name in card.targets else None


def all_cards() -> list[Card]:
    drivers = filter(None, (platform.loaded() for platform in PLATFORMS.values()))
    return [driver.card(ordinal) for driver in drivers for ordinal in range(driver.count())]


def is_absent(target: targets.Target) -> bool:
    """Whether its code can only be simulated here."""
    return (
        bool(targets.lacking(target)) if isinstance(target, targets.Cpu) else not card_for(target)
    )
