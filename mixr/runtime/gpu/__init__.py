"""This package finds the GPUs that are present, and calls their drivers through ctypes."""

from collections.abc import Iterator

from mixr import targets
from mixr.runtime.gpu.cuda import Cuda
from mixr.runtime.gpu.driver import Card
from mixr.runtime.gpu.hip import Hip
from mixr.support.errors import Error
from mixr.targets.chips import MIN_MULTIPROCESSORS

PLATFORMS: dict[str, type[Cuda] | type[Hip]] = {"cuda": Cuda, "hip": Hip}


def find_current_card(platform: str, ordinal: int | None = None) -> Card | None:
    """Return the platform's card of an ordinal, or else this thread's, or else its first."""
    driver = PLATFORMS[platform].load()
    if not driver or not (count := driver.count_cards()):
        return None
    if ordinal is not None and ordinal >= count:
        raise Error(f"there is no GPU {ordinal}: {driver.TITLE} has {count}, counted from 0")
    return driver.get_card(ordinal)


def list_candidates(platform: str, ordinal: int | None = None) -> Iterator[Card]:
    """Yield the platform's card of an ordinal, or else all of its cards, the current one first."""
    if first := find_current_card(platform, ordinal):
        yield first
        others = range(first.driver.count_cards() if ordinal is None else 0)
        yield from (first.driver.get_card(i) for i in others if i != first.ordinal)


def find_card(target: targets.Target, ordinal: int | None = None) -> Card | None:
    """Return the first card that can run this target's code."""
    cards = list_candidates(target.platform, ordinal) if isinstance(target, targets.Gpu) else ()
    return next((card for card in cards if target.name in card.targets), None)


def require_card(target: targets.Target, ordinal: int | None) -> Card:
    if card := find_card(target, ordinal):
        return card
    problem = "no such GPU is here" if ordinal is None else f"GPU {ordinal} is no such chip"
    raise Error(
        f"this program is for {target.name}, and {problem}; "
        "compile it with simulate=True to run it in the simulator"
    )


def fit_to_card(target: targets.Target, ordinal: int | None = None) -> targets.Target:
    """Return a target with the multiprocessors of the card that would run it, if there is one."""
    if not isinstance(target, targets.Gpu) or target.has_own_count:
        return target
    card = find_card(target, ordinal)
    if card is None or card.multiprocessors == target.multiprocessors:
        return target
    return target.with_multiprocessors(max(card.multiprocessors, MIN_MULTIPROCESSORS))


def list_cards() -> list[Card]:
    """Return every card that this process can see, on every platform."""
    drivers = filter(None, (platform.load() for platform in PLATFORMS.values()))
    return [
        driver.get_card(ordinal) for driver in drivers for ordinal in range(driver.count_cards())
    ]


def needs_simulation(target: targets.Target) -> bool:
    """Return whether this machine lacks the GPU, or the CPU features, that a target's code needs."""
    if isinstance(target, targets.Cpu):
        return bool(targets.find_missing_features(target))
    return find_card(target) is None
