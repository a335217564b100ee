"""GPUs that are present: their drivers, which ctypes calls, and the device that runs a plan."""

from mixr import targets
from mixr.runtime.gpu.cuda import Cuda
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.hip import Hip

PLATFORMS = {"cuda": Cuda, "hip": Hip}


def present_card(platform: str) -> Card | None:
    """The card that the thread is using, or else the first."""
    driver = PLATFORMS[platform].loaded()
    return driver and driver.present_card()


def card_for(target: targets.Target) -> Card | None:
    """The card that is present, if it can run this target's code."""
    card = present_card(target.platform) if isinstance(target, targets.Gpu) else None
    return card if card and target.name in card.targets else None
