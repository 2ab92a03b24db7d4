"""Stands in for the graphs of EAGLE-3 and MTP."""

from functools import cache
from unittest.mock import patch

import numpy as np

from benchmarks.busy import text
from benchmarks.busy.costs import Costs
from benchmarks.busy.timeline import Timeline
from controller.simulation.sources import assumed_levels
from cost_models.published import EAGLE3_ACCEPTANCE, MTP_ACCEPTANCE
from workers.drafters.eagle.graphs import GraphTrees
from workers.drafters.eagle.options import TreeOptions
from workers.drafters.heads.device_beam import FIELDS

_TREES = 4096
_TOKEN = FIELDS.index("token")


def replace_graphs(costs: Costs, timeline: Timeline) -> None:
    def read(trees: GraphTrees, size: int) -> None:
        with timeline.launch("drafter") as queue:
            staged, network = trees._unread.staged, trees._network
            roots, tokens = (staged[name].numpy()[:size] for name in ("roots", "tokens"))
            anchors[roots] = tokens
            queue(costs.head(network.shape, size, int(staged["rotations"][0]), logits=False))

    def first(trees: GraphTrees, size: int) -> None:
        """Writes all the levels, since the host reads only those that it has queued."""
        with timeline.launch("drafter") as queue:
            shape, own = trees._network.shape, anchors[:size]
            queue(costs.head(shape, size, 0, layers=False))
            nodes = _trees(trees._network.is_mtp)[own % _TREES]
            depths = np.arange(1, nodes.shape[1] + 1)[:, None]
            flips = nodes[..., _TOKEN].astype(np.int64)
            nodes[..., _TOKEN] = text.following(own[:, None, None], depths) ^ flips
            trees._nodes.numpy()[:size] = nodes

    def following(trees: GraphTrees, size: int) -> None:
        with timeline.launch("drafter") as queue:
            context = int(trees._trees.staged["length"][:size].sum())
            queue(costs.head(trees._network.shape, size * trees._width, context))

    anchors = np.zeros(1024, np.int64)
    patch.multiple(GraphTrees, _read_staged=read, _first_level=first, _next_level=following).start()


@cache
def _trees(is_mtp: bool) -> np.ndarray:
    """As `device_beam.choose` gives them, with the bits to flip in the right token for a token."""
    acceptance, tree = MTP_ACCEPTANCE if is_mtp else EAGLE3_ACCEPTANCE, TreeOptions()
    levels = assumed_levels(acceptance, _TREES, tree.width, tree.depth)
    flips = levels.rank ^ levels.true_rank
    none = 0 * flips
    fields = levels.survival, levels.parent, flips, levels.chance, none, levels.rank, none
    return np.stack(fields, -1, dtype=np.float32)
