"""Grows trees level by level on the host. Each level keeps a request's likeliest few nodes, among
which is always the next node of its main path."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from controller.protocol.arrays import Floats, Ints
from controller.protocol.drafts import Distributions, Drafts
from controller.protocol.forest import ANCHOR, Forest
from workers.drafters.guessing import MIN_CHANCE, SHORTLIST, guess
from workers.drafters.protocol import Prompt
from workers.drafters.shortlist import shortlist


class Prediction(NamedTuple):
    """A head's output after some nodes or anchors. The first dimensions are those of its rows."""

    scores: Tensor  # [..., shortlist] the top logits
    tokens: Tensor  # [..., shortlist] in the target's vocabulary
    acceptance: Tensor | None = None  # [...] a confidence head's log-odds for the next token

    @classmethod
    def of(
        cls, logits: Tensor, tokens: Tensor | None, acceptance: Tensor | None = None
    ) -> "Prediction":
        """`tokens` holds the target's id for each logit, if they differ."""
        scores, columns = shortlist(logits, SHORTLIST)
        return cls(scores, columns if tokens is None else tokens[columns], acceptance)


class Frontier(NamedTuple):
    """The nodes of one level that may have children, ordered by prompt."""

    depth: int
    prompt: Ints  # [rows]
    parent: Ints  # [rows] a row of the previous prediction
    token: Ints  # [rows]


def grow(
    first: Prediction, predict: Callable[[Frontier], Prediction], prompts: Sequence[Prompt],
    trees: Ints, width: int, levels: int,
) -> Drafts:  # fmt: skip
    """`first` has a row for each prompt's anchor, and `trees` their indices in the call. It stops
    once no node is above its cutoff. The best first node is kept anyway, for the calibrator."""
    cutoffs = np.array([max(prompt.cutoff, MIN_CHANCE) for prompt in prompts])
    depths = np.minimum([prompt.depth for prompt in prompts], levels)
    prediction, prompt, survival = first, np.arange(len(prompts)), np.ones(len(prompts))
    above, main = np.full(len(prompts), ANCHOR), np.ones(len(prompts), np.bool_)
    parts: list[Drafts] = []
    for depth in range(1, levels + 1):
        scores, tokens = (part.numpy()[:, None] for part in prediction[:2])
        asked = [prompts[index] for index in prompt.tolist()]
        guesses = guess(scores, tokens, asked, np.array([depth - 1]), width)
        offers = survival[:, None] * guesses.confidence
        leads = main[:, None] & (np.arange(width) == 0)
        row, rank = _best(offers + leads, prompt, width)
        wanted = (offers[row, rank] >= cutoffs[prompt[row]]) | (leads[row, rank] & (depth == 1))
        row, rank = row[wanted], rank[wanted]
        level = guesses.drafts(row, rank, trees[prompt[row]], above[row], np.full(len(row), depth))
        if prediction.acceptance is not None:
            level = with_acceptance(level, prediction.acceptance.numpy()[row])
        numbers = sum(len(part.forest) for part in parts) + np.arange(len(row))
        parts.append(level)
        on = (depth < depths[prompt[row]]) & (offers[row, rank] >= cutoffs[prompt[row]])
        if not on.any():
            break
        row, rank, above = row[on], rank[on], numbers[on]
        prompt, survival, main = prompt[row], offers[row, rank], leads[row, rank]
        prediction = predict(Frontier(depth, prompt, row, guesses.token[row, rank]))
    return _join(parts)


def with_acceptance(drafts: Drafts, odds: Floats) -> Drafts:
    """Adds a confidence head's output as two signals, since it says opposite things of a best guess
    and of its runners-up."""
    runner_up = drafts.signals[:, 1]
    signals = np.column_stack([drafts.signals, odds * (1 - runner_up), odds * runner_up])
    return Drafts(drafts.forest, drafts.confidence, signals, drafts.q)


def _best(keys: Floats, prompt: Ints, width: int) -> tuple[Ints, Ints]:
    """Returns the (row, rank) of each prompt's `width` highest keys, best first."""
    owner = prompt.repeat(width)  # ascending, so sorting leaves it as it is
    order = np.lexsort((-keys.ravel(), owner))
    row, rank = np.divmod(order[np.arange(len(owner)) - owner.searchsorted(owner) < width], width)
    return row, rank


def _join(levels: Sequence[Drafts]) -> Drafts:
    """Their parents count through all the levels."""
    columns = zip(
        *((d.forest.tree, d.forest.token, d.forest.parent, d.forest.depth) for d in levels),
        strict=True,
    )
    stacked = Forest(*map(np.concatenate, columns))
    forest, moved_to = stacked.by_tree(np.arange(len(stacked)))
    order = np.argsort(moved_to)
    confidence = np.concatenate([level.confidence for level in levels])[order]
    signals = np.concatenate([level.signals for level in levels])[order]
    q: Distributions | None = None
    if drawn := [level.q for level in levels if level.q is not None]:
        q = np.concatenate(drawn)[order]
    return Drafts(forest, confidence, signals, q)
