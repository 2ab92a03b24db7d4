"""Stands in for DFlash's graphs."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.busy import text
from benchmarks.busy.clients import SAMPLED
from benchmarks.busy.costs import Costs
from benchmarks.busy.timeline import Timeline
from controller.protocol.arrays import Ints
from controller.protocol.forest import ANCHOR
from controller.protocol.requests import Sampling
from cost_models.published import BLOCK
from workers.drafters.dflash.config import DFlashOptions
from workers.drafters.dflash.graphs import GraphPasses
from workers.drafters.dflash.trees import grow
from workers.drafters.launching import staged_prompts
from workers.drafters.protocol import Prompt

_LEVELS, _EXTRA = BLOCK - 1, DFlashOptions().extra_nodes


def replace_graphs(costs: Costs, timeline: Timeline) -> None:
    trees = cache(_Trees)  # a verifier alone need not grow them

    def absorb(_: GraphPasses, size: int) -> None:
        with timeline.launch("drafter") as queue:
            queue(costs.absorb(size))

    def draft(passes: GraphPasses, blocks: int) -> Sequence[Tensor]:
        with timeline.launch("drafter") as queue:
            staged = passes._blocks.staged
            anchors, starts = (
                staged[name].numpy()[: blocks * BLOCK : BLOCK] for name in ("tokens", "rotations")
            )
            queue(costs.draft(blocks, int(starts.sum())))
            prompts = staged_prompts(staged)
            limits = prompts.temperature, prompts.depth, prompts.cutoff
            nodes = trees().of(anchors, starts, *(own.numpy()[:blocks] for own in limits))
            return [torch.from_numpy(nodes)]

    replaced = {"_absorb_staged": absorb, "_draft_staged": draft}
    patch.multiple(GraphPasses, **replaced).start()


class _Trees:
    """A tree for each of the text's blocks, greedy and sampled. They are grown in advance, so that
    the stand-in takes little of the host's time, and pruned to each prompt's depth and cutoff."""

    def __init__(self) -> None:
        self._shortlists = shortlists = text.Shortlists()
        blocks = np.arange(shortlists.count)
        logits, tokens = shortlists(0 * blocks, blocks)
        # Each is [sampled, block, place]. A chain's nodes are never pruned by the cutoff.
        self._nodes = np.zeros((2, len(blocks), _LEVELS + _EXTRA, 7), np.float32)
        self._survival = np.ones(self._nodes.shape[:-1], np.float32)
        for sampled, sampling in enumerate((Sampling(), Sampling(**SAMPLED))):
            samplings = (sampling._replace(seed=seed) for seed in blocks.tolist())
            prompts = [Prompt("", blocks[:1], own, _LEVELS, 0.0) for own in samplings]
            drafts = grow(logits, tokens, prompts, blocks, _EXTRA)
            forest, first = drafts.forest, drafts.forest.tree.searchsorted(drafts.forest.tree)
            at = sampled, forest.tree, np.arange(len(forest)) - first
            flips = forest.token ^ text.following(0, forest.depth)
            parent = np.where(forest.parent == ANCHOR, ANCHOR, forest.parent - first)
            columns = forest.depth, flips, parent, 0 * first, drafts.confidence, drafts.signals
            self._nodes[at] = np.column_stack(columns)
            self._survival[at] = np.where(
                at[2] < _LEVELS, 1, forest.path_products(drafts.confidence)
            )

    def of(
        self, anchors: Ints, positions: Ints, temperature: NDArray[Any], depth: Ints,
        cutoff: NDArray[Any],
    ) -> NDArray[np.float32]:  # fmt: skip
        """As `drafting.grow` returns them."""
        at = (temperature > 0).astype(np.int64), self._shortlists.block(anchors, positions)
        nodes = self._nodes[at]
        depths, flips = nodes[..., :2].astype(np.int64).transpose(2, 0, 1)
        nodes[..., 1] = text.following(anchors[:, None], depths) ^ flips
        nodes[..., 0] *= (depths <= depth[:, None]) & (self._survival[at] >= cutoff[:, None])
        return nodes
