"""The two forward passes of a DFlash drafter, and their eager form for a CPU."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from controller.protocol.arrays import Ints
from controller.protocol.drafts import Drafts
from workers.drafters.dflash import dspark
from workers.drafters.dflash.config import DFlashOptions, DSparkOptions
from workers.drafters.dflash.network import Network
from workers.drafters.dflash.trees import grow
from workers.drafters.heads.beam import Prediction
from workers.drafters.heads.drafter import Unread, gather_on_host
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched, Prompt
from workers.runtime.attention import PagedAttention
from workers.runtime.device import Device
from workers.runtime.dispatch import attention_for
from workers.runtime.layout import Layout, Span


class Passes(Protocol):
    def absorb(self, unread: Sequence[Unread]) -> None:
        """Writes the features' keys and values to the KV cache."""

    def draft(
        self, blocks: Sequence[Span], prompts: Sequence[Prompt], trees: Ints
    ) -> Drafts | Launched:
        """Drafts a tree from each prompt's block. `trees` are the prompts' places in their call."""


class EagerPasses:
    def __init__(
        self, network: Network, cache: DrafterCache, device: Device,
        tree: DFlashOptions | DSparkOptions,
    ) -> None:  # fmt: skip
        self.network, self._cache, self._device, self._tree = network, cache, device, tree

    @torch.inference_mode()
    def absorb(self, unread: Sequence[Unread]) -> None:
        self.network.absorb(gather_on_host(unread), *self.pack([u.span for u in unread])[1:])

    @torch.inference_mode()
    def draft(self, blocks: Sequence[Span], prompts: Sequence[Prompt], trees: Ints) -> Drafts:
        network, tree, (tokens, positions, paged) = self.network, self._tree, self.pack(blocks)
        (hidden, logits), anchors = network(tokens, positions, paged), tokens[:: network.block_size]
        if isinstance(tree, DSparkOptions):
            return dspark.grow_on_host(network, hidden, logits, anchors, prompts, trees, tree.width)
        if selector := network.candidate_selector:
            candidates, scores = selector(hidden, logits, anchors)
        elif network.tokens is not None:
            scores, candidates, _ = Prediction.of(logits, network.tokens)
        else:
            return grow(logits.numpy(), None, prompts, trees, tree.extra_nodes)
        return grow(scores.numpy(), candidates.numpy(), prompts, trees, tree.extra_nodes)

    def pack(self, spans: Sequence[Span]) -> tuple[Tensor, Tensor, PagedAttention]:
        layout = Layout.pack(spans)
        paged = attention_for(self._cache.tensors, layout, self._device)
        return torch.as_tensor(layout.tokens), torch.as_tensor(layout.rotations), paged
