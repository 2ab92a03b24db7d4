"""Stands in for the graphs of a small model that drafts."""

from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.busy import text
from benchmarks.busy.costs import Costs
from benchmarks.busy.timeline import Timeline
from cost_models.published import QWEN3_8B
from workers.drafters.small_model.graphs import GraphChains

_ACCEPTANCE = 0.72  # assumed, for each token: about what SmolLM2-135M has for SmolLM2-1.7B


def replace_graphs(costs: Costs, timeline: Timeline) -> None:
    guesses, read = _guesses(), np.zeros(0, np.int64)

    def run(chains: GraphChains, size: int) -> None:
        nonlocal read
        with timeline.launch("drafter") as queue:
            tokens, feeds, positions = (
                chains._inputs.staged[name].numpy()[:size]
                for name in ("tokens", "feeds", "rotations")
            )
            read = np.where(feeds < 0, tokens, chains._guessed.numpy()[feeds]) % len(guesses)
            queue(costs.small_model(size, int(positions[0])))

    def guess(chains: GraphChains, size: int) -> tuple[Tensor, Tensor]:
        with timeline.launch("drafter"):
            own = guesses[read.take(chains._inputs.staged["last_rows"].numpy()[:size], mode="clip")]
            chains._guessed.numpy()[:size] = own[:, 0, 0, 1]
            return torch.from_numpy(own), torch.empty(size, 1)

    patch.multiple(GraphChains, _run=run, _guess_staged=guess).start()


def _guesses() -> np.ndarray:
    """After each token, two guesses as `drafting.guess` gives them, with calibrated confidences."""
    random, tokens = np.random.default_rng(0), np.arange(QWEN3_8B.vocabulary)
    best = random.beta(1.5 * _ACCEPTANCE, 1.5 * (1 - _ACCEPTANCE), len(tokens))
    confidence = np.stack([best, np.minimum((1 - best) / 2, best)], 1)
    true_rank = (random.random((len(tokens), 1)) > confidence.cumsum(1)).sum(1)
    guessed = text.following(tokens)[:, None] ^ true_rank[:, None] ^ np.arange(2)
    fields = 0 * guessed, guessed, confidence, 0 * confidence
    return np.stack(fields, -1, dtype=np.float32)[:, None]
