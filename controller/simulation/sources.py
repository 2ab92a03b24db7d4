"""Where simulated drafts come from."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from controller.protocol.arrays import Bools, Floats, Ints
from controller.protocol.forest import ANCHOR

_EASE, _EASE_SPREAD, _DEPTH_TREND, _NODE_SPREAD = 5.64, 0.75, 0.08, 5.44


class Tree(NamedTuple):
    parent: Ints  # [nodes] within the tree, or ANCHOR
    depth: Ints
    confidence: Floats  # as the drafter claimed it
    chance: Floats  # the best that a calibrator can make of that
    right: Bools  # given that the parent is; true for one sibling at most


class Source(Protocol):
    draft_length: int
    sequential: bool

    def tree(self, request: int, step: int) -> Tree: ...


class Recorded:
    """Replays each request's trees in order, so that easy and hard requests stay so."""

    def __init__(self, requests: Sequence[Sequence[Tree]], sequential: bool = False) -> None:
        self.sequential = sequential
        self._requests = requests
        self.draft_length = max(int(t.depth.max(initial=1)) for trees in requests for t in trees)

    def tree(self, request: int, step: int) -> Tree:
        trees = self._requests[request % len(self._requests)]
        return trees[step % len(trees)]


def published_blocks(requests: int = 128, steps: int = 64) -> Recorded:
    """Blocks of 16 that are accepted as the D-cut authors report of DFlash on Qwen3-8B.

    A node's log-odds are its block's ease, plus a trend with its depth, plus noise. The four
    constants are fitted to their acceptance figures alone, and to none of their speed-ups.
    """
    random, depth = np.random.default_rng(0), np.arange(1, 16)
    ease = random.normal(_EASE, _EASE_SPREAD, (requests, steps, 1))
    odds = ease + _DEPTH_TREND * depth + random.normal(0, _NODE_SPREAD, (requests, steps, 15))
    chance = 1 / (1 + np.exp(-odds))
    right = random.random(chance.shape) < chance
    parent = ANCHOR + depth - 1
    return Recorded([
        [Tree(parent, depth, c, c, r) for c, r in zip(*request, strict=True)]
        for request in zip(chance, right, strict=True)
    ])  # fmt: skip


class Levels(NamedTuple):
    """Trees with the same number of nodes at each level. Each array is [trees, levels, width]."""

    parent: Ints  # its place in the level above
    rank: Ints  # among its parent's guesses
    true_rank: Ints  # that of the target's own token there
    chance: Floats  # given its parent
    survival: Floats


def assumed_levels(acceptance: float, trees: int, width: int, levels: int) -> Levels:
    """Trees as EAGLE-3 and MTP grow them. A best guess has a chance c whose mean is `acceptance`.
    The others share half of the rest, each with half as much as the one before it."""
    random, each, ranks = np.random.default_rng(0), np.arange(trees)[:, None], np.arange(width)
    survival, grown = np.ones((trees, 1)), []
    for _ in range(levels):
        best = random.beta(1.5 * acceptance, 1.5 * (1 - acceptance), (*survival.shape, 1))
        chances = np.where(ranks, np.minimum((1 - best) / 2, best) * 0.5**ranks, best)
        true_rank = (random.random(best.shape) > chances.cumsum(-1)).sum(-1)
        offers = (survival[..., None] * chances).reshape(trees, -1)
        chosen = np.argsort(-(offers + np.eye(1, offers.shape[1])), 1)[:, :width]
        (parent, rank), survival = np.divmod(chosen, width), offers[each, chosen]
        grown.append((parent, rank, true_rank[each, parent], chances[each, parent, rank], survival))
    return Levels(*(np.stack(part, 1) for part in zip(*grown, strict=True)))


def assumed_trees(
    acceptance: float, width: int, levels: int, requests: int = 128, steps: int = 64
) -> Recorded:
    grown = assumed_levels(acceptance, requests * steps, width, levels)
    depth = np.arange(1, levels + 1).repeat(width)
    above, rank, true_rank = (part.reshape(len(part), -1) for part in grown[:3])
    chance = grown.chance.reshape(len(above), -1)
    parent = np.where(depth == 1, ANCHOR, (depth - 2) * width + above)
    trees = [
        Tree(p, depth, c, c, r) for p, c, r in zip(parent, chance, rank == true_rank, strict=True)
    ]
    return Recorded([trees[first::requests] for first in range(requests)], sequential=True)
