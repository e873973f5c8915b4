"""Memory that a kernel takes and gives back, which no dispatch mode can see."""

from typing import NamedTuple


class Scratch(NamedTuple):
    """Blocks that are alive together. A kernel may go through several such stages."""

    sizes: tuple[int, ...]
    optional: bool = False  # the kernel has a slower way that does without
    results_to_come: int = 0  # how many of the results are allocated only afterwards
