"""The part of a head's drafter that keeps its KV cache up with the target's features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from controller.protocol.arrays import Ints
from controller.protocol.drafts import Drafts
from controller.protocol.features import Features
from controller.protocol.requests import Sampling
from workers.drafters.heads.features import as_floats
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Drafter, Prompt, finished
from workers.runtime.device import Device
from workers.runtime.layout import ROOT, Span
from workers.runtime.staging import pinned_buffer


class Unread(NamedTuple):
    """One request's new features, and where their keys and values go. See `Span`."""

    tree: int  # the prompt's index in its call
    table: Any  # an array, or a tensor on the drafter's device
    rows: Sequence[int] | Ints
    following: Ints  # [rows] the token after each feature's position
    pages: Sequence[int]
    start: int
    shift: int

    @property
    def span(self) -> Span:
        tokens = self.following.tolist()
        return Span(self.pages, self.start, tokens, range(ROOT, len(tokens) - 1), self.shift)


def gather_on_host(unread: Sequence[Unread]) -> torch.Tensor:
    parts = (as_floats(torch.from_numpy(own.table.take(own.rows, 0))).float() for own in unread)
    return torch.cat(list(parts))


class HeadDrafter(Drafter):
    windowed = True

    def __init__(self, feature: str, cache: DrafterCache, device: Device) -> None:
        self.node_type, self.asynchronous = device.name, not device.is_cpu
        self.features, self.cache = (feature,), cache

    def allocate(self, size: int) -> memoryview:
        return pinned_buffer(size)

    def features_known(self, request: str) -> int:
        return self.cache.read(request)

    def behind(self, prompt: Prompt) -> int:
        return self.cache.behind(prompt.id, prompt.tokens) - 1

    def propose(self, prompts: Sequence[Prompt]) -> Drafts:
        return finished(self.submit(prompts))

    def release(self, request: str) -> None:
        self.cache.release(request)

    def warm_up(self, width: int) -> None:
        blank = Features.of(0, {self.features[0]: np.zeros((1, width), np.float32)})
        self.propose([Prompt("warm-up", np.zeros(2, np.int64), Sampling(), 2, 0.0, blank)])
        self.release("warm-up")

    def take_unread(
        self, prompts: Sequence[Prompt], draft_rows: int, limit: int | None = None
    ) -> tuple[list[Unread], list[int]]:
        """Reserves the cache for up to `limit` new features of each prompt, and then `draft_rows`.
        Returns those features, and the indices of the prompts for which they reach the anchor."""
        unread, current = [], []
        in_call, (name,) = {prompt.id for prompt in prompts}, self.features
        for index, prompt in enumerate(prompts):
            anchor, new = len(prompt.tokens) - 1, prompt.features
            held = self.cache.reserve(prompt.id, anchor + 1, draft_rows, prompt.window, in_call)
            if held is None:
                continue
            if new and new.start <= held.read:
                rows = held.view(new.rows[: anchor - new.start], held.length, new.start)[:limit]
                if len(rows):
                    following = held.view(prompt.tokens[1:], held.length)[: len(rows)]
                    place = held.pages, held.length, held.shift
                    unread.append(Unread(index, new.tables[name], rows, following, *place))
                    held.length += len(rows)
            if held.read == anchor:
                current.append(index)
        return unread, current
