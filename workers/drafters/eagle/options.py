"""The options of EAGLE-3 and MTP."""

from dataclasses import dataclass

from workers.errors import StartupError

_MAX_WIDTH, _MAX_DEPTH = 16, 32


@dataclass(frozen=True)
class TreeOptions:
    width: int = 4  # the most nodes at each level
    depth: int = 8  # the most levels
    strict: bool = True  # refuse config keys and weights that dcut does not understand

    def __post_init__(self) -> None:
        if not (1 <= self.width <= _MAX_WIDTH and 1 <= self.depth <= _MAX_DEPTH):
            raise StartupError(
                f"A drafter's 'width' must be from 1 to {_MAX_WIDTH}, "
                f"and its 'depth' from 1 to {_MAX_DEPTH}."
            )
