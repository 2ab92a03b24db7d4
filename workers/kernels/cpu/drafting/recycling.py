"""Grows each request's tree best first: the next node is always the one most likely to survive."""

import heapq
import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable
from numpy.typing import NDArray

from controller.protocol.arrays import Floats, Ints
from controller.protocol.forest import ANCHOR
from workers.kernels.cpu.drafting.jit import to_int
from workers.kernels.cpu.drafting.mixture import (
    CANDIDATE,
    CORPUS,
    OWN_TABLE,
    OWN_TEXT,
    PLACES,
    Sources,
    Votes,
    estimate,
)
from workers.kernels.cpu.drafting.successors import Table, table_at
from workers.kernels.cpu.drafting.text_index import CONTEXT, MATCHES, Array, index_at, read_context

_INTEGERS = (
    "depth", "own", "own_sets", "shared", "shared_sets",
    "text", "text_capacity", "text_length", "corpus", "corpus_capacity", "corpus_length",
    "prompt_start", "reply_start", "cursor", "lag",
)  # fmt: skip
REQUEST = np.dtype([("cutoff", np.float64), *((name, np.int64) for name in _INTEGERS)])

_LEAST_SURVIVAL = 0.002
_CUTOFF_SCALE = 0.7  # raw confidences are rough, so nodes are kept down to this share of the cutoff
_LEAST_VOTE = 0.2  # of what a node needs; several smaller votes rarely add up to that


class _Node(NamedTuple):
    parent: int  # an earlier node of the batch, or ANCHOR
    token: int
    depth: int
    confidence: float
    signals: tuple[float, float, float, float]  # three sources' shares, and the longest match


@njit(cache=True, nogil=True)
def build_trees(requests: NDArray[np.void], seed: Table, most: int) -> tuple[Ints, Floats]:
    """Returns a `Forest`'s columns [4, nodes], and [nodes, 5] each confidence and its signals.
    `requests` are `REQUEST` records, and each gets at `most` that many nodes."""
    links, values = (
        np.empty((4, len(requests) * most), np.int64),
        np.empty((len(requests) * most, 5)),
    )
    contexts = np.empty((most + 1, CONTEXT), np.int32)  # after the anchor, and after each node
    votes = Votes(
        np.empty(PLACES, CANDIDATE), np.zeros(PLACES, np.int32), np.empty((2, MATCHES), np.int64)
    )
    offers = [_Node(0, 0, 0, 0.0, (0.0, 0.0, 0.0, 0.0)) for _ in range(0)]  # typed, for numba
    frontier = [(0.0, 0) for _ in range(0)]  # a heap of the offers, by their negated survival
    size = 0
    for tree in range(len(requests)):
        request, first = requests[tree], size
        sources = _sources(request, seed)
        offers.clear()
        frontier.clear()
        read_context(sources.text, contexts[0])
        parent, depth, survival = ANCHOR, 0, 1.0
        while size - first < most:
            if depth < request["depth"]:
                state = sources, contexts[size - first], votes
                _offer_children(offers, frontier, request, state, parent, depth, survival)
            if not frontier:
                break
            negated, offer = heapq.heappop(frontier)
            node = offers[offer]
            links[0, size], links[1, size] = tree, node.token
            links[2, size], links[3, size] = node.parent, node.depth
            values[size, 0] = node.confidence
            for column, signal in enumerate(node.signals):
                values[size, 1 + column] = signal
            parent, depth, survival, size = size, node.depth, -negated, size + 1
            above = 0 if node.parent == ANCHOR else node.parent - first + 1
            contexts[size - first, 0] = node.token
            for back in range(1, CONTEXT):
                contexts[size - first, back] = contexts[above, back - 1]
    return links[:, :size], values[:size]


@register_jitable
def _offer_children(
    offers: list[_Node], frontier: list[tuple[float, int]], request: np.void,
    state: tuple[Sources, Array, Votes], parent: int, depth: int, survival: float,
) -> None:  # fmt: skip
    sources, context, votes = state
    needed = max(_CUTOFF_SCALE * request["cutoff"], _LEAST_SURVIVAL) / survival
    count, total = estimate(sources, context, depth == 0, _LEAST_VOTE * needed, votes)
    for at in range(count):
        vote = votes.candidates[at]
        weight = np.float64(vote["weight"])
        if weight >= needed * total:
            heapq.heappush(frontier, (-survival * weight / total, len(offers)))
            parts = vote["parts"]
            shares = parts[OWN_TEXT] / weight, parts[CORPUS] / weight, parts[OWN_TABLE] / weight
            signals = *shares, math.log1p(to_int(vote["matched"]))
            offers.append(_Node(parent, to_int(vote["token"]), depth + 1, weight / total, signals))


@register_jitable
def _sources(request: np.void, seed: Table) -> Sources:
    return Sources(
        table_at(request["own"], request["own_sets"]),
        table_at(request["shared"], request["shared_sets"]),
        seed,
        index_at(request["text"], request["text_capacity"], request["text_length"]),
        index_at(request["corpus"], request["corpus_capacity"], request["corpus_length"]),
        request["prompt_start"], request["reply_start"], request["cursor"], request["lag"],
    )  # fmt: skip
