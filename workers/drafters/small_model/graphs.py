"""A small model's chains on a GPU. Each level reads the previous level's guesses on the device, so
the host queues all the levels at once, and waits only for the last."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from controller.protocol.drafts import Distributions, Drafts
from controller.protocol.forest import ANCHOR
from cost_models.grid import graph_sizes
from workers.drafters import launching
from workers.drafters.guessing import SHORTLIST, Guesses
from workers.drafters.paging import DrafterCache
from workers.drafters.protocol import Launched
from workers.drafters.shortlist import shortlist
from workers.drafters.small_model.chains import RANKS, Chain, Level, Rows
from workers.kernels.gpu import drafting
from workers.options import RuntimeOptions
from workers.runtime.gpu.graphs import Graphs
from workers.runtime.gpu.static import StaticInputs
from workers.runtime.layout import Layout
from workers.runtime.model import Model
from workers.runtime.pages import pages_for
from workers.sampling.rejection import SUPPORT

_GRAPH_ROWS = 1024  # more than one call processes for any single request
_GIVEN = -1  # as a row's `feeds`: its token comes from the host


class GraphChains:
    def __init__(
        self, model: Model, cache: DrafterCache, vocabulary: int, options: RuntimeOptions
    ) -> None:
        self._model, self._vocabulary, self._reach = model, vocabulary, launching.Reach()
        sizes = graph_sizes(_GRAPH_ROWS)
        self._forward, self._guess = Graphs(self._run, sizes), Graphs(self._guess_staged, sizes)
        rows, config = sizes[-1], model.config
        self._limits = rows, min(cache.pool.pages, rows * pages_for(config.max_position_embeddings))
        fields = dict.fromkeys(("feeds", "last_rows"), ((rows,), torch.int32))
        self._inputs = StaticInputs(
            cache.tensors, config.num_attention_heads, model.device, *self._limits,
            {**fields, **launching.prompt_fields(rows)},
        )  # fmt: skip
        self._hidden = cache.tensors.keys.new_zeros(rows, config.hidden_size)
        self._guessed = torch.zeros(rows, dtype=torch.int32, device=model.device.torch)
        if not options.enforce_eager and model.capturable:
            self._forward.capture(model.device)
            self._guess.capture(model.device)

    def draft(self, chains: Sequence[Chain]) -> Drafts | Launched:
        outputs, levels, rows = launching.Outputs(), list[Level](), 0
        draws = any(chain.prompt.draws for chain in chains)
        for own in launching.passes_for([chain.unread for chain in chains], *self._limits):
            for level, tensors in self._launch(chains[own], rows):
                outputs.add(tensors[: 1 + draws])
                levels.append(level)
                rows += len(level.tree)
        if not levels:
            return Drafts.none()

        def result() -> tuple[Drafts, float]:
            (guesses, *q), seconds = outputs.collect()
            drafted = Rows.of(levels, _to_guesses(guesses, q[0] if draws else None))
            self._commit(drafted, {chain.tree: chain for chain in chains})
            return drafted.drafts(), seconds

        return Launched(outputs.wait, result)

    def _launch(self, chains: Sequence[Chain], row: int) -> Iterator[tuple[Level, list[Tensor]]]:
        """Queues one level after another, and yields each. `row` is the first level's first row."""
        layout = Layout.pack([chain.unread for chain in chains])
        wanted = [at for at, chain in enumerate(chains) if chain.current]
        chains, last_rows = [chains[at] for at in wanted], (layout.bounds[1:] - 1)[wanted]
        described = launching.describe([chain.prompt for chain in chains])
        feeds, above = np.full(len(layout.tokens), _GIVEN), np.full(len(chains), ANCHOR)
        while True:
            size = self._forward.size_for(len(feeds))
            self._inputs.upload(layout, size, {"feeds": feeds, "last_rows": last_rows, **described})
            self._forward(size)
            if not (count := len(chains)):
                return
            tensors, depth = self._guess(self._guess.size_for(count)), described["level"] + 1
            tree = np.array([chain.tree for chain in chains])
            yield Level(tree, above, depth), [own[:count, 0] for own in tensors]

            level = depth.item(0)
            depths = [self._reach.depth_of(chain.prompt) for chain in chains]
            if not (on := [at for at, deepest in enumerate(depths) if level < deepest]):
                return
            chains, feeds, last_rows = [chains[at] for at in on], np.array(on), np.arange(len(on))
            described = {name: own[feeds] for name, own in {**described, "level": depth}.items()}
            above, row = row + feeds, row + count
            spans = [chain.held.span([0]) for chain in chains]
            layout = Layout.pack([replace(s, start=s.start + level - 1) for s in spans])

    def _commit(self, drafted: Rows, chains: dict[int, Chain]) -> None:
        best, read = drafted.best, defaultdict(list)
        fed = best.parent[best.parent != ANCHOR]
        for tree, token in zip(best.tree[fed].tolist(), best.token[fed].tolist(), strict=True):
            read[tree].append(token)
        for tree, tokens in read.items():
            chains[tree].held.append(tokens)
        if cutoff := min(chain.prompt.cutoff for chain in chains.values()):
            reach = best.depth[drafted.survival[:, 0] >= cutoff].max(initial=0)
            self._reach.learn(int(reach))

    def _run(self, size: int) -> None:
        tokens, positions, paged = self._inputs.of_size(size)
        feeds = self._inputs.staged["feeds"][:size]
        tokens = torch.where(feeds == _GIVEN, tokens, self._guessed[feeds])
        self._hidden[:size] = self._model.run(tokens, positions, paged)

    def _guess_staged(self, size: int) -> tuple[Tensor, Tensor]:
        staged = self._inputs.staged
        logits = self._model.head(self._hidden[staged["last_rows"][:size]])
        scores, tokens = shortlist(logits[:, None, : self._vocabulary], SHORTLIST)
        guesses, q = drafting.guess(
            scores, tokens, launching.staged_prompts(staged), RANKS, SUPPORT
        )
        self._guessed[:size] = guesses[:, 0, 0, drafting.GUESS_FIELDS.index("token")]
        return guesses, q


def _to_guesses(guesses: NDArray[Any], q: Distributions | None) -> Guesses:
    column, token, confidence, closeness = guesses.astype(np.float64).transpose(2, 0, 1)
    return Guesses(column.astype(np.int64), token.astype(np.int64), confidence, closeness, q)
