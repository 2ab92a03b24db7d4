"""Reads each request's new features, and grows a tree from the state after the last of them."""

from collections.abc import Sequence

import torch

from controller.protocol.drafts import Drafts
from workers.drafters.eagle.network import Network
from workers.drafters.eagle.options import TreeOptions
from workers.drafters.eagle.trees import EagerTrees, Trees
from workers.drafters.heads.drafter import HeadDrafter
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched, Prompt
from workers.options import RuntimeOptions
from workers.runtime.device import Device


class EagleDrafter(HeadDrafter):
    sequential = True

    def __init__(
        self, feature: str, network: Network, dtype: torch.dtype, tree: TreeOptions,
        device: Device, options: RuntimeOptions,
    ) -> None:  # fmt: skip
        shape = network.cache_shape(torch.float32 if device.is_cpu else dtype)
        self._draft_rows = tree.width * max(tree.depth - 1, 1)
        context = network.config.max_position_embeddings
        cache = DrafterCache(shape, device, options, context, self._draft_rows)
        super().__init__(feature, cache, device)
        self.network, self.draft_length = network, tree.depth
        self._trees: Trees
        self._max_features: int | None = None  # of one request in a call
        if device.is_cpu:
            self._trees = EagerTrees(network, cache, device, tree.width, tree.depth)
        else:
            from workers.drafters.eagle import graphs  # a CPU does not need Triton

            self._trees = graphs.GraphTrees(network, cache, device, tree.width, tree.depth, options)
            self._max_features = graphs.GRAPH_ROWS
        self.warm_up(network.config.hidden_size)

    def submit(self, prompts: Sequence[Prompt]) -> Drafts | Launched:
        unread, current = self.take_unread(prompts, self._draft_rows, self._max_features)
        reached = set(current)
        ready = [at for at, own in enumerate(unread) if own.tree in reached]
        return self._trees.draft(unread, ready, prompts) if unread else Drafts.none()
