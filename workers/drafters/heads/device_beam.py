"""The device's form of `beam.grow`. Every level has all its nodes, and the host prunes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from controller.protocol.arrays import Ints
from controller.protocol.drafts import Distributions, Drafts
from controller.protocol.forest import ANCHOR, Forest
from workers.drafters.guessing import MIN_CHANCE
from workers.drafters.heads.beam import Prediction, with_acceptance
from workers.drafters.protocol import Prompt
from workers.kernels.gpu import drafting
from workers.sampling.rejection import SUPPORT

FIELDS = "survival", "parent", "token", "confidence", "closeness", "rank", "acceptance"


class Level(NamedTuple):
    nodes: Tensor  # [prompts, width, FIELDS]; the first is on the main path
    q: Tensor  # [prompts, packed q] what that one was drawn from

    @property
    def survival(self) -> Tensor:
        return self.nodes[..., 0]

    @property
    def parent(self) -> Tensor:
        """Among the prompt's rows of the prediction."""
        return self.nodes[..., 1].long()

    @property
    def token(self) -> Tensor:
        return self.nodes[..., 2].long()


def choose(
    prediction: Prediction, survival: Tensor | None, prompts: drafting.Prompts, width: int
) -> Level:
    """`prediction` and `survival` have [prompts, rows] nodes. With no `survival`, they are the
    anchors. A CUDA graph can capture it."""
    scores, tokens, acceptance = prediction
    guesses, q = drafting.guess(scores, tokens, prompts, width, SUPPORT, siblings=True)
    offers = guesses[..., 2] if survival is None else survival[..., None] * guesses[..., 2]
    keys = (offers := offers.flatten(1)).clone()
    keys[:, 0] += 1
    best = keys.topk(width).indices
    parent, rank = best // width, best % width
    own = guesses.flatten(1, 2).take_along_dim(best[..., None], 1)
    odds = own[..., 0] if acceptance is None else acceptance.float().gather(1, parent)
    fields = offers.gather(1, best), parent, *own.unbind(-1)[1:], rank, odds
    return Level(torch.stack([field.float() for field in fields], -1), q[:, 0])


def to_drafts(
    nodes: NDArray[Any], q: Distributions | None, prompts: Sequence[Prompt], trees: Ints,
    has_acceptance: bool,
) -> Drafts:  # fmt: skip
    """`nodes` is [prompts, levels, width, FIELDS], and `q` is [prompts, levels, packed q]."""
    cutoffs, depths = np.array([(max(p.cutoff, MIN_CHANCE), p.depth) for p in prompts]).T
    kept = nodes[..., 0] >= cutoffs[:, None, None]
    kept &= np.arange(kept.shape[1])[:, None] < depths[:, None, None]
    kept[:, 0, 0] = True
    (prompt, level, _), values = kept.nonzero(), nodes[kept].T.astype(np.float64)
    numbers, (above, token) = kept.cumsum().reshape(kept.shape) - 1, values[1:3].astype(np.int64)
    parent = np.where(level > 0, numbers[prompt, level - 1, above], ANCHOR)
    signals = np.column_stack([values[4], values[5] > 0])
    forest = Forest(trees[prompt], token, parent, level + 1)
    drafts = Drafts(forest, values[3], signals, None if q is None else q[prompt, level])
    return with_acceptance(drafts, values[6]) if has_acceptance else drafts
