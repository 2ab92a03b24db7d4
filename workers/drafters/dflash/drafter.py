"""Drafts a block for every request in one forward pass, and expands each block into a tree."""

from collections.abc import Sequence

import numpy as np
import torch

from controller.protocol.drafts import Drafts
from workers.drafters.dflash.config import DFlashConfig
from workers.drafters.dflash.network import Network
from workers.drafters.dflash.passes import EagerPasses, Passes
from workers.drafters.heads.drafter import HeadDrafter
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched, Prompt
from workers.options import RuntimeOptions
from workers.runtime.cache import CacheShape
from workers.runtime.device import Device
from workers.runtime.layout import Span


class DFlashDrafter(HeadDrafter):
    def __init__(
        self, dflash: DFlashConfig, network: Network, device: Device, options: RuntimeOptions
    ) -> None:
        config = network.config
        dtype = torch.float32 if device.is_cpu else network.norm.weight.dtype
        shape = CacheShape(
            config.num_hidden_layers, config.num_key_value_heads, config.head_dim, dtype
        )
        cache = DrafterCache(shape, device, options, config.max_position_embeddings)
        super().__init__(dflash.feature, cache, device)
        self.draft_length = dflash.block_size - dflash.first_row
        self.passes: Passes
        if device.is_cpu:
            self.passes = EagerPasses(network, cache, device, dflash.options)
        else:
            from workers.drafters.dflash.graphs import GraphPasses  # a CPU does not need Triton

            self.passes = GraphPasses(network, cache, device, dflash.options, options)
        self._masks = [dflash.setting("mask_token_id")] * (dflash.block_size - 1)
        self.warm_up(config.hidden_size)

    def submit(self, prompts: Sequence[Prompt]) -> Drafts | Launched:
        if not (current := self.absorb(prompts)):
            return Drafts.none()
        ready = [prompts[index] for index in current]
        return self.passes.draft(self.blocks(ready), ready, np.array(current))

    def absorb(self, prompts: Sequence[Prompt]) -> list[int]:
        """Writes the new target features to the KV cache. Returns the indices of the prompts whose
        cache now reaches the anchor."""
        unread, current = self.take_unread(prompts, len(self._masks))
        if unread:
            self.passes.absorb(unread)
        return current

    def blocks(self, prompts: Sequence[Prompt]) -> list[Span]:
        return [self.cache.held[p.id][0].span([p.tokens.item(-1), *self._masks]) for p in prompts]
