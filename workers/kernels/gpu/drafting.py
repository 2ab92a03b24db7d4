"""Turns a drafter's top logits into guesses and trees, as `workers.drafters` does on the host.

Results are float32 throughout, so that each is one copy to the host. It holds token ids exactly.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.gpu import noise

GUESS_FIELDS = "column", "token", "confidence", "closeness"
NODE_FIELDS = "depth", "token", "parent", "row", "confidence", "closeness", "runner_up"
_GUESS, _NODE = tl.constexpr(len(GUESS_FIELDS)), tl.constexpr(len(NODE_FIELDS))
_INFINITY, _HUGE = tl.constexpr(float("inf")), tl.constexpr(1e30)


class Prompts(NamedTuple):
    """Each tensor is [prompts]."""

    seed: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    draws: Tensor  # whether it uses rejection sampling
    length: Tensor  # of its text
    level: Tensor  # of its first row of logits
    depth: Tensor  # the most levels that its tree may have
    cutoff: Tensor  # above 0


def guess(
    logits: Tensor, tokens: Tensor, prompts: Prompts, count: int, support: int,
    siblings: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns each row's best guesses, [prompts, rows, count, GUESS_FIELDS], and its packed q of up
    to `support` tokens.

    `tokens` is [prompts, levels, width]. `logits` is [prompts, rows, width], with the same number
    of rows for each level. If the rows are `siblings`, all are of one level, with their own tokens.
    """
    (batch, rows, width), levels = logits.shape, tokens.shape[1]
    guesses = logits.new_empty(batch, rows, count, len(GUESS_FIELDS), dtype=torch.float32)
    q = logits.new_empty(batch, rows, 2 * support, dtype=torch.float32)
    _guess[batch, rows](
        guesses, q, logits.contiguous(), tokens.contiguous(), *prompts[:-2],
        VARIANTS=rows // levels, SIBLINGS=siblings, WIDTH=width,
        COUNT=count, SUPPORT=support,
        LANES=triton.next_power_of_2(max(width, count + 1, support)),
    )  # fmt: skip
    return guesses, q


def grow(guesses: Tensor, prompts: Prompts, levels: int, extra_nodes: int) -> Tensor:
    """Returns each prompt's tree, [prompts, levels + extra_nodes, NODE_FIELDS]: the chain of best
    guesses, and then the likeliest other nodes whose survival reaches the cutoff.

    An unused place has the depth 0. A parent is a place in the same tree, or -1. If a level has
    several rows, a guess's children are in the next level's row of that guess's column.
    """
    batch, rows, count, _ = guesses.shape
    nodes = guesses.new_zeros(batch, levels + extra_nodes, len(NODE_FIELDS))
    lanes = triton.next_power_of_2((1 + levels + extra_nodes) * count)
    _grow[batch,](
        nodes, guesses, prompts.depth, prompts.cutoff, LEVELS=levels, VARIANTS=rows // levels,
        COUNT=count, EXTRA=extra_nodes, LANES=lanes, num_warps=min(max(lanes // 256, 1), 16),
    )  # fmt: skip
    return nodes


@triton.jit
def _guess(
    guesses: tl.tensor, q: tl.tensor, logits: tl.tensor, tokens: tl.tensor,
    seeds: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor,
    min_ps: tl.tensor, drawing: tl.tensor, lengths: tl.tensor, levels: tl.tensor,
    VARIANTS: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr, SUPPORT: tl.constexpr,
    SIBLINGS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A row is so short that each logit is compared with every other, in place of a sort."""
    prompt, lane = tl.program_id(0), tl.arange(0, LANES)
    row = prompt * tl.num_programs(1) + tl.program_id(1)
    token = tl.load(tokens + row // VARIANTS * WIDTH + lane, lane < WIDTH, 0)
    x = tl.load(logits + row * WIDTH + lane, lane < WIDTH, 0).to(tl.float32)
    x = tl.where(x > -_HUGE, tl.minimum(x, _HUGE), -_HUGE)  # so that NaNs give a valid guess too
    x = tl.where(lane < WIDTH, x, -_INFINITY)
    x -= tl.max(x)

    temperature, draws = tl.load(temperatures + prompt), tl.load(drawing + prompt) > 0
    length, sampled = tl.load(lengths + prompt), temperature > 0
    position = length + tl.load(levels + prompt) + (0 if SIBLINGS else tl.program_id(1) // VARIANTS)
    stream = noise.stream_key(tl.load(seeds + prompt), position)
    if sampled:
        limits = tl.load(top_ks + prompt), tl.load(top_ps + prompt), tl.load(min_ps + prompt)
        x = _scaled(x, temperature, limits)
        x = tl.where(draws, x, x + noise.gumbel(stream, token))

    rank = _count((x[None, :] > x[:, None]) | ((x[None, :] == x[:, None]) & (lane < lane[:, None])))
    odds = tl.exp(x - tl.max(x))
    runner_up = tl.sum(tl.where(rank[None, :] == rank[:, None] + 1, odds[None, :], 0.0), 1)
    confidence = tl.where(rank < tl.where(draws, 1, LANES), odds / tl.sum(odds), 0.0)
    closeness = tl.where(odds > 0, runner_up / tl.where(odds > 0, odds, 1.0), 0.0)

    # A drawn guess's confidence and closeness must not depend on which token was drawn.
    column, weights = lane, tl.where(rank < tl.where(draws & sampled, SUPPORT, 0), odds, 0.0)
    packed = q + row * (2 * SUPPORT) + rank
    tl.store(packed, tl.where(weights > 0, token, 0), rank < SUPPORT)
    tl.store(packed + SUPPORT, weights, rank < SUPPORT)
    if draws & sampled:
        mass = tl.sum(tl.where(rank[None, :] <= rank[:, None], weights[None, :], 0.0), 1)
        goal = noise.uniform(stream, -length) * tl.max(mass)
        drawn = tl.min(tl.where(mass >= goal, rank, LANES))
        column = tl.where(rank == 0, _at(lane, rank, drawn), lane)
        token = tl.where(rank == 0, _at(token, rank, drawn), token)
        confidence = tl.where(rank == 0, 1 / tl.sum(weights), 0.0)

    place, wanted = guesses + (row * COUNT + rank) * _GUESS, rank < COUNT
    tl.store(place, column, wanted)
    tl.store(place + 1, token, wanted)
    tl.store(place + 2, confidence, wanted)
    tl.store(place + 3, closeness, wanted)


@triton.jit
def _scaled(gaps: tl.tensor, temperature: float, limits: tl.tuple) -> tl.tensor:
    """Divides by the temperature, and sets what min-p, top-k and top-p exclude to -inf."""
    top_k, top_p, min_p = limits
    scaled, higher = gaps / temperature, gaps[None, :] > gaps[:, None]
    odds = tl.exp(scaled)
    allowed = (odds >= min_p) & (_count(higher) < tl.where(top_k > 0, top_k, 2**30))
    odds = tl.where(allowed, odds, 0.0)
    before = tl.sum(tl.where(higher, odds[None, :], 0.0), 1)
    allowed &= before < tl.where(top_p < 1, top_p * tl.sum(odds), _INFINITY)
    return tl.where(allowed, scaled, -_INFINITY)


@triton.jit
def _count(pairs: tl.tensor) -> tl.tensor:
    return tl.sum(pairs.to(tl.int32), 1)


@triton.jit
def _grow(
    nodes: tl.tensor, guesses: tl.tensor, depths: tl.tensor, cutoffs: tl.tensor,
    LEVELS: tl.constexpr, VARIANTS: tl.constexpr, COUNT: tl.constexpr, EXTRA: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Best-first search. The first COUNT lanes hold the anchor's children, the next COUNT the first
    node's, and so on: their survival (0 once they are in the tree), and their row of guesses."""
    prompt, lane = tl.program_id(0), tl.arange(0, LANES)
    nodes += prompt * ((LEVELS + EXTRA) * _NODE)
    guesses += prompt * (LEVELS * VARIANTS * COUNT * _GUESS)
    deepest, cutoff = tl.minimum(tl.load(depths + prompt), LEVELS), tl.load(cutoffs + prompt)
    confidences = guesses + lane % COUNT * _GUESS + 2
    frontier = tl.load(confidences, lane < COUNT, 0.0)
    rows = tl.zeros((LANES,), tl.int32)

    size, extra, best = tl.zeros_like(deepest), tl.zeros_like(deepest), tl.zeros_like(deepest)
    survival = _at(frontier, lane, best)
    while survival > 0:
        row, rank = _at(rows, lane, best), best % COUNT
        own, node = guesses + (row * COUNT + rank) * _GUESS, nodes + size * _NODE
        depth = row // VARIANTS + 1
        tl.store(node, depth)
        tl.store(node + 1, tl.load(own + 1))
        tl.store(node + 2, best // COUNT - 1)
        tl.store(node + 3, row)
        tl.store(node + 4, tl.load(own + 2))
        tl.store(node + 5, tl.load(own + 3))
        tl.store(node + 6, tl.minimum(rank, 1))
        size += 1

        below, children = depth * VARIANTS, lane // COUNT == size
        if VARIANTS > 1:
            below += tl.load(own).to(tl.int32)
        offered = tl.zeros_like(frontier)
        if depth < deepest:
            offered = tl.load(confidences + below * (COUNT * _GUESS), children, 0.0)
        frontier = tl.where(children, offered * survival, tl.where(lane == best, 0.0, frontier))
        rows = tl.where(children, below, rows)

        best = size * COUNT
        survival = _at(frontier, lane, best)
        if (extra > 0) | (survival <= 0):  # the chain has ended
            extra += 1
            survival, best = tl.max(frontier, 0, return_indices=True)
            survival = tl.where((extra <= EXTRA) & (survival >= cutoff), survival, 0.0)


@triton.jit
def _at(values: tl.tensor, keys: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(keys == key, values, 0))
