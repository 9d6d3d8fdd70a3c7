"""Rounding whole numbers. Compiled code, which holds sizes as floats, has `tiling.rounding`."""


def ceil_div(size: int, step: int) -> int:
    """How many steps cover `size`."""
    return (size + step - 1) // step


def next_multiple(size: int, step: int) -> int:
    """The least multiple of `step` that is at least `size`."""
    return ceil_div(size, step) * step
