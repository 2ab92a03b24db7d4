"""Drafts a call's trees on a GPU, with one wait, for the last level.

The host uploads the shape of whole trees once: `width` rows for each level. Then it only replays
one graph for each level, which finds its inputs and its nodes' parents on the device.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from controller.protocol.drafter import MAX_CATCH_UP
from controller.protocol.drafts import Drafts
from cost_models.grid import graph_sizes
from workers.drafters import launching
from workers.drafters.eagle.network import LastLevel, Network
from workers.drafters.heads import device_beam
from workers.drafters.heads.device_beam import FIELDS, Level
from workers.drafters.heads.drafter import Unread
from workers.drafters.heads.uploads import FeatureBuffer
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched, Prompt
from workers.options import RuntimeOptions
from workers.runtime.device import Device
from workers.runtime.gpu.graphs import Graphs
from workers.runtime.gpu.static import StaticInputs, TritonAttention
from workers.runtime.layout import ROOT, Layout
from workers.sampling.rejection import SUPPORT

GRAPH_ROWS = MAX_CATCH_UP + 256  # of features in a pass; more than a call brings for one request
_GRAPH_TREES = 64  # in a pass


class GraphTrees:
    def __init__(
        self, network: Network, cache: DrafterCache, device: Device, width: int, levels: int,
        options: RuntimeOptions,
    ) -> None:  # fmt: skip
        self._network, self._width, self._reach = network, width, launching.Reach()
        self._levels, self._rows = levels, width * max(levels - 1, 1)  # the last level is not run
        self._read = Graphs(self._read_staged, graph_sizes(GRAPH_ROWS))
        self._first = Graphs(self._first_level, graph_sizes(_GRAPH_TREES))
        self._next = Graphs(self._next_level, self._first.sizes)
        rows, trees, keys = self._read.sizes[-1], self._first.sizes[-1], cache.tensors.keys
        self._pages, hidden = cache.pool.pages, network.config.hidden_size
        shape = cache.tensors, network.config.num_attention_heads, device
        fields = dict.fromkeys(("sources", "roots"), ((rows,), torch.int32))
        self._unread = StaticInputs(*shape, rows, self._pages, fields)
        self._trees = StaticInputs(
            *shape, trees * self._rows, self._pages, launching.prompt_fields(trees)
        )
        self._features = FeatureBuffer(keys, rows, hidden)
        self._roots = keys.new_zeros(trees + 1, hidden)  # the last takes the rows that are none
        self._states = keys.new_zeros(trees, width, hidden)  # of the latest level's parents
        self._latest = torch.zeros(trees, width, len(FIELDS), device=keys.device)
        self._nodes = torch.zeros(trees, levels, width, len(FIELDS), device=keys.device)
        self._q = torch.zeros(trees, levels, 2 * SUPPORT, device=keys.device)
        self._level = torch.zeros(1, dtype=torch.int64, device=keys.device)  # the latest
        self._places = torch.arange(trees * self._rows, device=keys.device).view(trees, -1, width)
        cache.tensors.values.zero_()  # deeper rows are read before they are written, with weight 0
        if not options.enforce_eager and network.capturable:
            for graphs in self._read, self._first, self._next:
                graphs.capture(device)

    def draft(
        self, unread: Sequence[Unread], ready: Sequence[int], prompts: Sequence[Prompt]
    ) -> Drafts | Launched:
        roots = [unread[at] for at in ready]
        asked, outputs = [prompts[root.tree] for root in roots], launching.Outputs()
        if behind := [own for at, own in enumerate(unread) if at not in ready]:
            self._read_features(behind, drafts=False)
        if not roots:
            return Drafts.none()
        levels = min(max(map(self._reach.depth_of, asked)), self._levels)
        draws = any(prompt.draws for prompt in asked)
        for first in range(0, len(roots), limit := self._first.sizes[-1]):
            own = roots[first : first + limit]
            self._read_features(own, drafts=True)
            self._grow(own, asked[first : first + limit], levels)
            outputs.add([part[: len(own), :levels] for part in (self._nodes, self._q)[: 1 + draws]])

        def result() -> tuple[Drafts, float]:
            (nodes, *q), seconds = outputs.collect()
            trees = np.array([root.tree for root in roots])
            drafts = device_beam.to_drafts(nodes, q[0] if draws else None, asked, trees, False)
            if any(prompt.cutoff for prompt in asked):
                self._reach.learn(int(drafts.forest.depth.max()))
            return drafts, seconds

        return Launched(outputs.wait, result)

    def _read_features(self, unread: Sequence[Unread], drafts: bool) -> None:
        """If it `drafts`, the state of each request's last row goes to `_roots`, in order."""
        unused, count = len(self._roots) - 1, 0
        for table, same in self._features.tables(unread):
            spans = [part.span for part in same]
            for own in launching.passes_for(spans, self._read.sizes[-1], self._pages):
                layout = Layout.pack(spans[own])
                size = self._read.size_for(rows := len(layout.tokens))
                roots, first, count = np.full(size, unused), count, count + len(layout.starts)
                if drafts:
                    roots[layout.bounds[1:] - 1] = range(first, count)
                sources = [row for part in same[own] for row in part.rows]
                self._unread.upload(layout, size, {"sources": np.array(sources), "roots": roots})
                self._features.gather(table, self._unread.staged["sources"][:rows])
                self._read(size)

    def _grow(self, roots: Sequence[Unread], prompts: Sequence[Prompt], levels: int) -> None:
        size = self._first.size_for(len(roots))
        self._trees.upload(self._layout(roots), size * self._rows, launching.describe(prompts))
        self._first(size)
        for _ in range(1, levels):
            self._next(size)

    def _layout(self, roots: Sequence[Unread]) -> Layout:
        """Trees of `width` parallel chains, which have the depths of any trees of that width."""
        count, rows, starts = len(roots), self._rows, [r.start + len(r.rows) for r in roots]
        layout = Layout.of([r.pages for r in roots], starts, [rows] * count, [[0] * rows] * count)
        positions = layout.positions - layout.places + layout.places // self._width
        rotations = positions + np.array([root.shift for root in roots]).repeat(rows)
        parents = np.maximum(layout.places - self._width, ROOT)
        return replace(layout, positions=positions, rotations=rotations, parents=parents)

    def _read_staged(self, size: int) -> None:
        tokens, positions, paged = self._unread.of_size(size)
        states = self._network(tokens, self._features.rows[:size], positions, paged)
        self._roots[self._unread.staged["roots"][:size]] = states

    def _first_level(self, size: int) -> None:
        self._level.zero_()
        self._states[:size, 0] = self._roots[:size]
        self._choose(self._roots[:size, None], None)

    def _next_level(self, size: int) -> None:
        """Runs the latest level's nodes, and chooses among their children."""
        staged, latest = self._trees.staged, Level(self._latest[:size], self._q[:size])
        # The modulo only matters while a graph is captured, which runs levels out of turn.
        level = self._level % self._places.shape[1]
        rows = self._places[:size].index_select(1, level)[:, 0]
        keys = staged["own_keys"][rows]
        parents = torch.where(level > 0, keys[:, :1] - self._width + latest.parent, keys[:, :1] - 1)
        rows, total = rows.flatten(), size * self._rows
        staged["parent_keys"][rows] = parents.flatten().int()
        paged = LastLevel(TritonAttention(self._trees, total, staged["slots"][rows]), rows, total)
        above = self._states[:size].take_along_dim(latest.parent[..., None], 1).flatten(0, 1)
        states = self._network(latest.token.flatten(), above, staged["rotations"][rows], paged)
        self._states[:size] = states.view(size, self._width, -1)
        self._level.copy_((level + 1) % self._levels)
        staged["level"].add_(1)
        self._choose(self._states[:size], latest.survival)

    def _choose(self, states: Tensor, survival: Tensor | None) -> None:
        size, prompts = len(states), launching.staged_prompts(self._trees.staged)
        nodes, q = device_beam.choose(self._network.predict(states), survival, prompts, self._width)
        self._latest[:size] = nodes
        self._nodes[:size].index_copy_(1, self._level, nodes[:, None])
        self._q[:size].index_copy_(1, self._level, q[:, None])
