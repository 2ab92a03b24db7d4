"""Computes the features that drafters declare. Most are kept in the cache's pages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from controller.protocol.arrays import Ints
from controller.protocol.observations import TOP_TOKENS
from workers.runtime.cache import Column, PagedCache, Slots


@dataclass(frozen=True)
class HiddenTap:
    """A feature of some layers' concatenated outputs. Layer 0 is the first decoder layer, -1 is the
    embedding, and the one after the last is the final norm."""

    name: str
    column: Column
    layers: tuple[int, ...]
    project: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TopTokensTap:
    """A feature of the target's top next tokens, then their probabilities. All zero if unknown."""

    name: str
    count: int
    in_prompt: bool  # also for prompt tokens, which costs a pass of the LM head over the prompt

    @property
    def column(self) -> Column:
        return Column(2 * self.count, torch.float32)


@dataclass(frozen=True)
class VerdictTap:
    """The target's top next tokens for every verified row, rejected or not. They are not cached,
    and go out with the verdict."""

    name: ClassVar[str] = "verdict"
    count: ClassVar[int] = TOP_TOKENS


Tap = HiddenTap | TopTokensTap | VerdictTap


class Taps:
    def __init__(self, taps: Sequence[Tap]) -> None:
        """Taps with the same name are treated as one."""
        unique = {tap.name: tap for tap in taps}.values()
        self._hidden = [tap for tap in unique if isinstance(tap, HiddenTap)]
        self._top = [tap for tap in unique if isinstance(tap, TopTokensTap)]
        self.columns = {tap.name: tap.column for tap in unique if not isinstance(tap, VerdictTap)}
        self.in_verdict = sum(tap.count for tap in unique if isinstance(tap, VerdictTap))
        self.layers = {layer for tap in self._hidden for layer in tap.layers}
        self.need_prompt_logits = any(tap.in_prompt for tap in self._top)

    def write_rows(self, cache: PagedCache, slots: Slots, outputs: dict[int, Tensor]) -> None:
        """Writes the hidden-state features of all rows of a pass, and zeroes their top tokens."""
        for tap in self._hidden:
            first, *others = (outputs[layer] for layer in tap.layers)
            joined = torch.cat([first, *others], dim=-1) if others else first
            cache.write(tap.name, slots, tap.project(joined))
        for top in self._top:
            cache.erase(top.name, slots)

    def write_logits(
        self, cache: PagedCache, slots: Slots, logits: Tensor,
        rows: Ints | None = None, in_prompt: bool = False,
    ) -> None:  # fmt: skip
        """Writes the top-token features for the given `rows` of `logits`, on the CPU path. The
        GPU path gives no `rows`, and writes them for all."""
        for tap in self._top:
            if in_prompt and not tap.in_prompt:
                continue
            if rows is not None:
                from workers.kernels.cpu import ranking

                on_host = np.ascontiguousarray(logits.numpy())
                cache.write(tap.name, slots, ranking.top_tokens(on_host, rows, tap.count))
            else:
                from workers.kernels.gpu import ranking as on_device

                cache.write(tap.name, slots, on_device.top_tokens(logits, tap.count))


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """Returns each row's top tokens, then their probabilities, as a `TopTokensTap` stores them.
    It uses only torch, for a backend that runs its own kernels."""
    best, tokens = logits.topk(count)
    total = (logits - best[:, :1]).exp_().sum(-1, keepdim=True, dtype=torch.float32)
    return torch.cat([tokens.float(), (best - best[:, :1]).float().exp() / total], dim=-1)
