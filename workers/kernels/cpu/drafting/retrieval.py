"""Builds retrieval's trees from their sources: copied spans, branches, and their successors."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numba import carray, njit, typeof
from numba.extending import register_jitable
from numpy.typing import NDArray

from controller.protocol.arrays import Floats, Ints
from controller.protocol.forest import ANCHOR
from workers.kernels.cpu.drafting.jit import pointer
from workers.kernels.cpu.drafting.matching import LONGEST_MATCH, copied_token, extended_length
from workers.kernels.cpu.drafting.search import (
    NOWHERE,
    Settings,
    Source,
    Text,
    anchor_sources,
    find_equal,
    find_similar,
    semantic_candidates,
    similarities,
)
from workers.kernels.cpu.drafting.vectors import Stored, widened

Trees = tuple[tuple[Ints, Ints, Ints, Ints], Floats, Floats]
"""The columns of a `Forest`, the confidences [nodes] and the signals [nodes, kinds * signals]."""

# A request passes the addresses of its `Text`.
_REQUEST = np.dtype(
    [
        ("length", np.int64),
        ("depth", np.int64),
        ("cutoff", np.float64),
        ("tokens", np.uintp),  # int64 [at least length]
        ("contexts", np.uintp),  # float16 [at least length, width]
        ("top", np.uintp),  # float32 [at least length, 2 * branches]
    ]
)

_RUNNER_UP_DEPTH = 6
_CUTOFF_SCALE = 0.5  # raw confidences are rough, so nodes are kept down to this share of the cutoff

# The calibrator learns separate weights for each kind of node.
_KINDS = _FIRST_COPIED, _COPIED, _BRANCH, _SUCCESSOR = tuple(range(4))
_SIGNALS = 7  # for each kind


class _Node(NamedTuple):
    kind: int
    parent: int  # an earlier node of the batch, or ANCHOR
    token: int
    confidence: float
    source: Source
    chance: float  # the target's probability of the token at the source; NaN if unknown
    context: float  # a copy's lead over the other sources, or the confidence left for branches


def load_kernel(
    width: int, embedding: Stored, settings: Settings
) -> Callable[[Sequence[tuple[float, ...]]], Trees]:
    """Compiles the kernel. Returns a function from `_REQUEST` tuples to the batch's trees.

    The function is bound to fixed types, because numba's dispatch takes as long as building a tree.
    """
    fixed = width, embedding, settings
    compiled = _build_trees.compile(tuple(map(typeof, (np.empty(0, _REQUEST), *fixed))))
    return lambda requests: compiled(np.array(requests, _REQUEST), *fixed)


@njit(cache=True, nogil=True, no_cfunc_wrapper=True)
def _build_trees(
    requests: NDArray[np.void], width: int, embedding: Stored, settings: Settings
) -> Trees:
    nodes = [_Node(0, 0, 0, 0.0, Source(0, 0.0, 0), 0.0, 0.0) for _ in range(0)]  # typed, for numba
    ends = np.empty(len(requests), np.int64)
    for tree in range(len(requests)):
        request = requests[tree]
        length, depth, floor = (
            request["length"],
            request["depth"],
            _CUTOFF_SCALE * request["cutoff"],
        )
        text = Text(
            carray(pointer(request["tokens"]), (length,), np.int64),
            carray(pointer(request["contexts"]), (length, width), np.int16),
            carray(pointer(request["top"]), (length, 2 * settings.branches), np.float32),
        )
        sources = anchor_sources(text, embedding, settings)
        if sources:
            first_copied = len(nodes)
            for rank in range(min(len(sources), settings.copies)):
                if sources[rank].matched:
                    _add_copy(nodes, text, sources, rank, depth, floor)
            first_branch = len(nodes)
            _add_branches(nodes, first_copied, text.top, sources[0], floor)
            if settings.successors and depth > 1 and len(nodes) > first_branch:
                _add_successors(nodes, first_branch, text, embedding, settings)
        ends[tree] = len(nodes)
    trees: Trees = _to_arrays(nodes, ends)
    return trees


@register_jitable
def _add_copy(
    nodes: list[_Node], text: Text, sources: list[Source], rank: int, depth: int, floor: float
) -> None:
    """Adds the text after one source as a chain, while its survival is at least `floor`."""
    position, similarity, matched = sources[rank]
    lead, survival = _lead(sources, rank), 1.0
    for level in range(min(depth, _RUNNER_UP_DEPTH) if rank else depth):
        token = copied_token(text.tokens, position, level)
        chance = _chance(text.top, position + level, token)
        source = Source(position, similarity, extended_length(matched, level))
        confidence = _copy_confidence(source.matched, chance) * (0.3 if rank and not level else 1.0)
        survival *= confidence
        if survival < floor:
            break
        kind, parent = (_COPIED, len(nodes) - 1) if level else (_FIRST_COPIED, ANCHOR)
        nodes.append(_Node(kind, parent, token, confidence, source, chance, lead))


@register_jitable
def _lead(sources: list[Source], rank: int) -> float:
    """Returns a source's similarity minus the highest similarity among the other sources."""
    best_other = -math.inf
    for other in range(len(sources)):
        if other != rank and sources[other].similarity > best_other:
            best_other = sources[other].similarity
    return sources[rank].similarity - best_other if len(sources) > 1 else 0.5


@register_jitable
def _add_branches(
    nodes: list[_Node], first_copied: int, top: NDArray[np.float32], source: Source, floor: float
) -> None:
    """Adds the target's top tokens at `source`, except the tokens that start a copy."""
    copies, count = range(first_copied, len(nodes)), top.shape[1] // 2
    copied = 0.0
    for node in copies:
        copied += nodes[node].confidence if nodes[node].parent == ANCHOR else 0.0
    left = max(0.05, 1 - copied)
    for rank in range(count):
        token, chance = int(top[source.position, rank]), top[source.position, count + rank]
        confidence = left * (0.6 if source.matched else 0.3) * chance**0.6
        wanted = chance > 0 and confidence >= floor
        for node in copies:
            wanted &= nodes[node].parent != ANCHOR or nodes[node].token != token
        if wanted:
            nodes.append(
                _Node(_BRANCH, ANCHOR, token, confidence, source, np.float64(chance), left)
            )


@register_jitable
def _add_successors(
    nodes: list[_Node], first_branch: int, text: Text, embedding: Stored, settings: Settings
) -> None:
    """Adds a child to each branch: the token that followed the branch token's best source."""
    tokens = text.tokens
    # The anchor has no hidden state yet, so its source's hidden state is used instead.
    query = widened(text.contexts[nodes[first_branch].source.position + 1])
    similarity = similarities(text.contexts, query, settings.rerank)
    unmatched = []
    for branch in range(first_branch, len(nodes)):
        end = find_equal(tokens, similarity, nodes[branch].token) if settings.exact else NOWHERE
        if end == NOWHERE:
            unmatched.append(branch)
        else:
            matched = 2 if tokens[end - 1] == tokens[-1] else 1
            nodes.append(_successor(text, branch, Source(end, similarity[end], matched)))
    if settings.semantic and unmatched:
        candidates = semantic_candidates(similarity)
        for branch in unmatched:
            end = find_similar(
                tokens, candidates, nodes[branch].token, embedding, settings.threshold
            )
            if end != NOWHERE:
                nodes.append(_successor(text, branch, Source(end, similarity[end], 0)))


@register_jitable
def _successor(text: Text, branch: int, source: Source) -> _Node:
    token = text.tokens[source.position + 1]
    chance = _chance(text.top, source.position, token) or math.nan
    confidence = _copy_confidence(source.matched, chance)
    return _Node(_SUCCESSOR, branch, token, confidence, source, chance, 0.0)


@register_jitable
def _chance(top: NDArray[np.float32], position: int, token: int) -> float:
    """Returns the target's probability of `token` after `position`: 0 if it was not among the top
    tokens there, and NaN if the top tokens are unknown."""
    count = top.shape[1] // 2
    chance = math.nan
    for rank in range(count if position < len(top) else 0):
        if top[position, count + rank] > 0:
            if top[position, rank] == token:
                return float(top[position, count + rank])
            chance = 0.0
    return chance


@register_jitable
def _copy_confidence(matched: int, chance: float) -> float:
    odds = (matched + 0.3) / 2
    if not math.isnan(chance):  # a token with a low probability is less likely to recur
        odds *= 0.4 + chance
    return odds / (1 + odds)


@register_jitable
def _to_arrays(nodes: list[_Node], ends: Ints) -> Trees:
    """Converts the nodes to arrays. Tree `i` has the nodes up to `ends[i]`."""
    links, confidence = np.empty((4, len(nodes)), np.int64), np.empty(len(nodes))
    tree, token, parent, depth = links[0], links[1], links[2], links[3]
    signals = np.empty((len(nodes), len(_KINDS) * _SIGNALS))
    current = 0
    for at in range(len(nodes)):
        node = nodes[at]
        while at == ends[current]:
            current += 1
        tree[at], token[at], parent[at] = current, node.token, node.parent
        depth[at] = 1 if node.parent == ANCHOR else depth[node.parent] + 1
        confidence[at] = node.confidence
        own = _signals(node)
        for kind in range(len(_KINDS)):
            for i in range(_SIGNALS):
                signals[at, kind * _SIGNALS + i] = own[i] if kind == node.kind else 0.0
    return (tree, token, parent, depth), confidence, signals


@register_jitable
def _signals(node: _Node) -> tuple[float, ...]:
    known = not math.isnan(node.chance)
    return (
        1.0,
        4 * (node.source.similarity - 0.75),
        math.log1p(node.source.matched),
        1.0 if node.source.matched == LONGEST_MATCH else 0.0,
        1.0 if known else 0.0,
        2 * node.chance - 1 if known else 0.0,
        4 * node.context,
    )
