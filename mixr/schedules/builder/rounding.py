"""Rounding of the sizes that a schedule computes at compile time."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def next_power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def previous_power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1
