"""DFlash's passes on a GPU. The host uploads indices, and gets back finished trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from controller.protocol.arrays import Ints
from controller.protocol.drafts import Distributions, Drafts
from controller.protocol.forest import ANCHOR, Forest
from cost_models.grid import graph_sizes
from workers.drafters import launching
from workers.drafters.dflash import dspark
from workers.drafters.dflash.config import DFlashOptions, DSparkOptions
from workers.drafters.dflash.network import Network
from workers.drafters.dflash.trees import guesses_per_row
from workers.drafters.heads import device_beam
from workers.drafters.heads.beam import Prediction
from workers.drafters.heads.drafter import Unread
from workers.drafters.heads.uploads import FeatureBuffer
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched, Prompt
from workers.kernels.gpu import drafting
from workers.options import RuntimeOptions
from workers.runtime.cache import slots_between
from workers.runtime.device import Device
from workers.runtime.gpu.graphs import Graphs
from workers.runtime.gpu.static import StaticInputs
from workers.runtime.layout import Layout, Span
from workers.sampling.rejection import SUPPORT

_GRAPH_BLOCKS = 64  # limit per pass; a pass this large is already compute-bound
_GRAPH_FEATURES = 1024


class GraphPasses:
    def __init__(
        self, network: Network, cache: DrafterCache, device: Device,
        tree: DFlashOptions | DSparkOptions, options: RuntimeOptions,
    ) -> None:  # fmt: skip
        self._network, self._cache, self._tree = network, cache, tree
        self._draft = Graphs(self._draft_staged, graph_sizes(_GRAPH_BLOCKS))
        self._absorb = Graphs(self._absorb_staged, graph_sizes(_GRAPH_FEATURES))
        blocks, features = self._draft.sizes[-1], self._absorb.sizes[-1]
        shape = cache.tensors, network.config.num_attention_heads, device
        self._blocks = StaticInputs(
            *shape, blocks * network.block_size, cache.pool.pages, launching.prompt_fields(blocks)
        )
        self._unread = StaticInputs(*shape, features, 0, {"sources": ((features,), torch.int32)})
        self._features = FeatureBuffer(cache.tensors.keys, features, network.config.hidden_size)
        if not options.enforce_eager:
            self._draft.capture(device)
            self._absorb.capture(device)

    def absorb(self, unread: Sequence[Unread]) -> None:
        limit, padding = self._absorb.sizes[-1], self._cache.tensors.padding_slot
        for table, same_table in self._features.tables(unread):
            sources: list[int] = []
            rotations: list[int] = []
            slots: list[int] = []
            for _, _, rows, _, pages, start, shift in same_table:
                sources.extend(rows)
                rotations += range(start + shift, start + shift + len(rows))
                slots += slots_between(pages, start, start + len(rows))
            for first in range(0, len(slots), limit):
                size = self._absorb.size_for(count := min(len(slots) - first, limit))
                own = slice(first, first + count)
                self._unread.staged.upload({
                    "sources": sources[own], "rotations": rotations[own],
                    "slots": slots[own] + [padding] * (size - count),
                })  # fmt: skip
                self._features.gather(table, self._unread.staged["sources"][:count])
                self._absorb(size)

    def draft(self, blocks: Sequence[Span], prompts: Sequence[Prompt], trees: Ints) -> Launched:
        outputs, block = launching.Outputs(), self._network.block_size
        draws = any(prompt.draws for prompt in prompts)
        limits = self._draft.sizes[-1] * block, self._cache.pool.pages
        for own in launching.passes_for(blocks, *limits):
            size = self._draft.size_for(count := own.stop - own.start)
            described = launching.describe(prompts[own])
            self._blocks.upload(Layout.pack(blocks[own]), size * block, described)
            outputs.add([tensor[:count] for tensor in self._draft(size)[: 1 + draws]])

        def result() -> tuple[Drafts, float]:
            (nodes, *q), seconds = outputs.collect()
            drawn, judged = q[0] if draws else None, bool(self._network.confidence_head)
            if isinstance(self._tree, DSparkOptions):
                return device_beam.to_drafts(nodes, drawn, prompts, trees, judged), seconds
            return to_drafts(nodes, drawn, trees), seconds

        return Launched(outputs.wait, result)

    def _absorb_staged(self, size: int) -> None:
        self._network.absorb(self._features.rows[:size], *self._unread.of_size(size)[1:])

    def _draft_staged(self, blocks: int) -> tuple[Tensor, Tensor]:
        network, prompts = self._network, launching.staged_prompts(self._blocks.staged)
        tokens, positions, paged = self._blocks.of_size(blocks * network.block_size)
        (hidden, logits), anchors = network(tokens, positions, paged), tokens[:: network.block_size]
        if isinstance(tree := self._tree, DSparkOptions):
            return dspark.grow_on_device(network, hidden, logits, anchors, prompts, tree.width)
        if selector := network.candidate_selector:
            candidates, scores = selector(hidden, logits, anchors)
        else:
            scores, candidates, _ = Prediction.of(logits, network.tokens)
        return grow(scores, candidates, prompts, tree.extra_nodes)


def grow(
    scores: Tensor, tokens: Tensor, prompts: drafting.Prompts, extra_nodes: int
) -> tuple[Tensor, Tensor]:
    """The device's form of `trees.grow`. Returns the arguments of `to_drafts`."""
    count = guesses_per_row(extra_nodes)
    guesses, q = drafting.guess(scores.flatten(1, -2), tokens, prompts, count, SUPPORT)
    return drafting.grow(guesses, prompts, tokens.shape[1], extra_nodes), q


def to_drafts(places: NDArray[Any], q: Distributions | None, trees: Ints) -> Drafts:
    """Drops the unused places of the trees. Their fields are `drafting.NODE_FIELDS`."""
    used = places[..., 0] > 0
    prompt, nodes = used.nonzero()[0], places[used].T
    depth, token, above, row = nodes[:4].astype(np.int64)
    numbers = used.cumsum().reshape(used.shape) - 1
    forest = Forest(
        trees[prompt], token, np.where(above < 0, ANCHOR, numbers[prompt, above]), depth
    )
    values = nodes[4:].astype(np.float64)
    return Drafts(forest, values[0], values[1:].T, None if q is None else q[prompt, row])
