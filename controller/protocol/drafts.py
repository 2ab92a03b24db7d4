"""A drafter's answer: trees with its confidence in each node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.protocol.arrays import Bools, Floats, Ints
from controller.protocol.forest import ANCHOR, Forest

Distributions = NDArray[np.float32]
"""[nodes, width] under rejection sampling, the q that each node's token was drawn from."""


@dataclass(frozen=True)
class Drafts:
    forest: Forest
    confidence: Floats  # [nodes] the drafter's own chance of a node, given its parent
    signals: Floats  # [nodes, a width of the drafter's choice] evidence for the calibrator
    q: Distributions | None = None

    @classmethod
    def none(cls) -> "Drafts":
        return cls(Forest.of(), np.zeros(0), np.zeros((0, 0)))

    @classmethod
    def join(cls, parts: Sequence[tuple["Drafts", Sequence[int]]]) -> "Drafts":
        """Put the answers to several calls together. Each comes with its trees' new places."""
        parts = [(drafts, trees) for drafts, trees in parts if len(drafts.forest)]
        if not parts:
            return cls.none()
        forests = [replace(d.forest, tree=np.take(trees, d.forest.tree)) for d, trees in parts]
        if len(parts) == 1:
            return replace(parts[0][0], forest=forests[0])
        stacked = Forest.stack(forests)
        forest, moved_to = stacked.by_tree(np.arange(len(stacked)))
        confidence = np.concatenate([drafts.confidence for drafts, _ in parts])
        signals = np.concatenate([drafts.signals for drafts, _ in parts])
        q = [drafts.q for drafts, _ in parts if drafts.q is not None]
        whole = cls(stacked, confidence, signals, np.concatenate(q) if q else None)
        return whole._of(forest, np.argsort(moved_to))

    def expected_tokens(self, trees: int) -> Floats:
        """[trees] how many nodes of each would be accepted, by the drafter's own confidences."""
        survival = self.forest.path_products(self.confidence)
        return np.bincount(self.forest.tree, survival, trees).astype(np.float64)

    def select(self, kept: Bools) -> "Drafts":
        return self._of(self.forest.select(kept), kept)

    def of_trees(self, first: int, stop: int) -> "Drafts":
        """The trees from `first` up to `stop`, numbered from zero."""
        kept = (first <= self.forest.tree) & (self.forest.tree < stop)
        forest = self.forest.select(kept)
        return self._of(replace(forest, tree=forest.tree - first), kept)

    def below(self, token: int) -> "Drafts":
        """What is left of a single tree once `token` has been emitted."""
        forest = self.forest
        kept = (forest.path_products((forest.depth > 1) | (forest.token == token)) > 0) & (
            forest.depth > 1
        )
        parent = np.where(forest.depth == 2, ANCHOR, forest.parent)
        return self._of(replace(forest, parent=parent, depth=forest.depth - 1).select(kept), kept)

    def _of(self, forest: Forest, nodes: Bools | Ints) -> "Drafts":
        q = None if self.q is None else self.q[nodes]
        return Drafts(forest, self.confidence[nodes], self.signals[nodes], q)


class Node(NamedTuple):
    """For building trees one node at a time."""

    parent: int  # an earlier node of its tree, or ANCHOR
    token: int
    confidence: float
    signals: tuple[float, ...]
    q: Distributions | None = None


def to_drafts(trees: Sequence[Sequence[Node]]) -> Drafts:
    """Siblings must have different tokens."""
    nodes = [node for tree in trees for node in tree]
    if not nodes:
        return Drafts.none()
    sizes = np.array([len(tree) for tree in trees])
    tree = np.repeat(np.arange(len(trees)), sizes)
    parents, tokens, confidences, signals, q = zip(*nodes, strict=True)
    parent = np.array(parents)
    parent = np.where(parent == ANCHOR, ANCHOR, parent + (np.cumsum(sizes) - sizes)[tree])
    columns = np.array(confidences), np.array(signals, np.float64)
    return Drafts(Forest.of(tree, tokens, parent), *columns, None if q[0] is None else np.array(q))
