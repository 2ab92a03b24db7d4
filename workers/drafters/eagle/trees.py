"""Drafts a call's trees eagerly, on a CPU. Only the nodes that are still worth it are run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from controller.protocol.drafts import Drafts
from workers.drafters.eagle.network import LastLevel, Network
from workers.drafters.heads import beam
from workers.drafters.heads.beam import Frontier, Prediction
from workers.drafters.heads.drafter import Unread, gather_on_host
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched, Prompt
from workers.runtime.device import Device
from workers.runtime.dispatch import attention_for
from workers.runtime.layout import ROOT, Layout, Span


class Trees(Protocol):
    def draft(
        self, unread: Sequence[Unread], ready: Sequence[int], prompts: Sequence[Prompt]
    ) -> Drafts | Launched:
        """Reads the features, and drafts after those of `unread` that are `ready`, by index."""


class EagerTrees:
    def __init__(
        self, network: Network, cache: DrafterCache, device: Device, width: int, levels: int
    ) -> None:
        self._network, self._cache, self._device = network, cache.tensors, device
        self._width, self._levels = width, levels

    @torch.inference_mode()
    def draft(
        self, unread: Sequence[Unread], ready: Sequence[int], prompts: Sequence[Prompt]
    ) -> Drafts:
        network, layout = self._network, Layout.pack([own.span for own in unread])
        paged = attention_for(self._cache, layout, self._device)
        tokens, positions = map(torch.as_tensor, (layout.tokens, layout.rotations))
        states = network(tokens, gather_on_host(unread), positions, paged)
        if not ready:
            return Drafts.none()
        states, roots = states[layout.bounds[1:][list(ready)] - 1], [unread[at] for at in ready]
        parents: list[list[int]] = [[] for _ in roots]  # of each tree's nodes that have been run
        places = [ROOT] * len(roots)  # of the latest rows, in their trees

        def predict(frontier: Frontier) -> Prediction:
            nonlocal states, places
            above, places = places, []
            for tree, row in zip(frontier.prompt.tolist(), frontier.parent.tolist(), strict=True):
                places.append(len(parents[tree]))
                parents[tree].append(above[row])
            growing, span = np.unique(frontier.prompt, return_inverse=True)
            layout = Layout.pack([_tree_span(roots[tree], parents[tree]) for tree in growing])
            rows = layout.bounds[span] + places
            whole = attention_for(
                self._cache, replace(layout, slots=layout.slots[rows]), self._device
            )
            paged = LastLevel(whole, torch.as_tensor(rows), len(layout.tokens))
            tokens, positions = map(torch.as_tensor, (frontier.token, layout.rotations[rows]))
            states = network(tokens, states[frontier.parent], positions, paged)
            return network.predict(states)

        trees = np.array([root.tree for root in roots])
        asked = [prompts[tree] for tree in trees]
        return beam.grow(network.predict(states), predict, asked, trees, self._width, self._levels)


def _tree_span(root: Unread, parents: list[int]) -> Span:
    return Span(root.pages, root.start + len(root.rows), [0] * len(parents), parents, root.shift)
