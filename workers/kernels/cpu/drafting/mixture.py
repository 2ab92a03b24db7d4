"""Estimates the target's next token after a context, as a weighted mean of several sources.

A source is an entry in a table of successors, or the token after one match in a text. The logarithm
of its weight is linear in a few of its properties. The coefficients were fitted by maximum
likelihood to greedy replies of SmolLM2-360M-Instruct, in equal parts with and without the rows of
rejected nodes. The controller's calibrator corrects what differs for another model.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.protocol.arrays import Ints
from workers.kernels.cpu.drafting.jit import borrowing, to_int
from workers.kernels.cpu.drafting.successors import ANY, MISSING, SLOTS, Table, key_of, locate
from workers.kernels.cpu.drafting.text_index import (
    END,
    MAX_LAG,
    NEAR,
    Array,
    Index,
    search,
    token_at,
)

_LAST, _PREVIOUS, _ANY = range(3)


class _Entry(NamedTuple):
    own: bool  # whether it is in the request's table, or else in the scope's
    first: int  # the two parts of its key
    second: int
    constant: float
    by_rows: float  # times the logarithm of its rows
    by_top: float  # times its likeliest token's probability


_ENTRIES = (
    _Entry(True, _PREVIOUS, _LAST, 1.7, 1.45, 1.1),
    _Entry(True, _ANY, _LAST, 1.1, 1.2, 0.8),
    _Entry(False, _PREVIOUS, _LAST, 0.15, 0.5, 1.9),
    _Entry(False, _ANY, _LAST, -0.35, 0.2, 1.2),
    _Entry(True, _PREVIOUS, _ANY, -0.35, 1.3, 0.35),  # what followed the last token's alternatives
    _Entry(True, _ANY, _PREVIOUS, -1.3, 0.0, 0.8),  # those alternatives, which may yet come
    _Entry(False, _ANY, _ANY, -0.05, -0.15, 0.0),
)
# For a match: a constant, the logarithm of its length, its length, and the logarithm of its rank.
_IN_TEXT = -0.7, 1.7, 0.025, -1.0
_IN_CORPUS = -0.2, 2.05, -0.04, -1.15  # fitted to repeated tasks, which `suffix` is for
_IN_PROMPT, _NEAR_CURSOR = 1.15, 0.7  # added to that
_IN_PREDICTION = 2.15  # not fitted: enough to outweigh a match in the prompt at the cursor
_RESUME = 0.2  # the weight of each token at the cursor just after an edit, divided by the lag
_RESUMED = 4  # how many such tokens, and the most lag
_UNKNOWN = 3.3  # the weight of a token that no source has

OWN_TEXT, CORPUS, OWN_TABLE, OTHER = range(4)  # the kinds of source
PLACES = 256  # in the hash table of candidates; more than all sources can fill
CANDIDATE = np.dtype(
    [
        ("token", np.int32),
        ("matched", np.int32),  # the longest match that it follows
        ("weight", np.float32),
        ("parts", np.float32, 4),  # of that weight, by the kind of source
        ("place", np.int32),
    ]
)


class Sources(NamedTuple):
    own: Table
    shared: Table
    seed: Table
    text: Index  # the prediction, the prompt and the reply
    corpus: Index  # earlier replies
    prompt_start: int  # in the text
    reply_start: int
    cursor: int
    lag: int


class Votes(NamedTuple):
    """Memory for one estimate at a time."""

    candidates: NDArray[np.void]  # [PLACES] of `CANDIDATE`
    places: NDArray[np.int32]  # [PLACES] by a token's hash, its candidate plus 1
    found: Ints  # as `search` fills it


@borrowing
def estimate(
    sources: Sources, context: Array, at_anchor: bool, least: float, votes: Votes
) -> tuple[int, float]:
    """Fills the first of `votes.candidates`. Returns how many, and the total weight. Votes for less
    than about `least` of that are dropped, so the heaviest sources come first."""
    count, total = _from_texts(sources, context, at_anchor, votes)
    count, total = _from_tables(sources, context, least, votes, count, total + _UNKNOWN)
    for candidate in range(count):
        votes.places[votes.candidates[candidate]["place"]] = 0
    return count, total


@borrowing
def _from_texts(
    sources: Sources, context: Array, at_anchor: bool, votes: Votes
) -> tuple[int, float]:
    count, total, found = 0, 0.0, votes.found
    near = sources.cursor if sources.lag < MAX_LAG else -NEAR
    for own in True, False:
        text, model = (sources.text, _IN_TEXT) if own else (sources.corpus, _IN_CORPUS)
        if not text.length:
            continue
        for rank in range(search(text, context, 1 if own else 2, near if own else -NEAR, found)):
            position, matched = found[0, rank], found[1, rank]
            odds = model[0] + model[1] * math.log(matched) + model[2] * matched
            odds += model[3] * math.log(1 + rank)
            if own:
                odds += _NEAR_CURSOR * (near <= position < near + NEAR)
                if position < sources.reply_start:
                    odds += _IN_PREDICTION if position < sources.prompt_start else _IN_PROMPT
            weight = math.exp(odds)
            kind = OWN_TEXT if own else CORPUS
            count = _vote(votes, count, token_at(text, position), weight, matched, kind)
            total += weight
    if at_anchor and 0 < sources.lag <= _RESUMED:
        for position in range(near, near + _RESUMED):
            token = token_at(sources.text, position)
            if token != END:
                count = _vote(votes, count, token, _RESUME / sources.lag, 0, OTHER)
                total += _RESUME / sources.lag
    return count, total


@borrowing
def _from_tables(
    sources: Sources, context: Array, least: float, votes: Votes, count: int, total: float
) -> tuple[int, float]:
    parts = to_int(context[0]), to_int(context[1]), to_int(ANY)
    for own, first, second, constant, by_rows, by_top in _ENTRIES:
        key = key_of(parts[first], parts[second])
        skipped = parts[_LAST if second == _PREVIOUS else _ANY]  # it is not its own alternative
        table = sources.own if own else sources.shared
        index, way = locate(table, key)
        if way == MISSING and not own:
            table = sources.seed
            index, way = locate(table, key)
        if way == MISSING:
            continue
        tokens, mass, rows = table[index]["tokens"], table[index]["mass"], table[index]["rows"][way]
        top = np.float32(0)
        for slot in range(SLOTS):
            top = max(top, mass[way, slot] if tokens[way, slot] != skipped else np.float32(0))
        weight = math.exp(constant + by_rows * math.log(rows) + by_top * top / rows)
        total += weight
        kind = OWN_TABLE if own else OTHER
        lightest = least * total * rows / weight
        for slot in range(SLOTS if top > lightest else 0):
            if mass[way, slot] > lightest and tokens[way, slot] != skipped:
                share = weight * mass[way, slot] / rows
                count = _vote(votes, count, to_int(tokens[way, slot]), share, 0, kind)
    return count, total


@borrowing
def _vote(votes: Votes, count: int, token: int, weight: float, matched: int, kind: int) -> int:
    """Adds weight to a token. Returns the new number of candidates."""
    place = token & (PLACES - 1)
    while votes.places[place] and votes.candidates[votes.places[place] - 1]["token"] != token:
        place = (place + 1) & (PLACES - 1)
    if not votes.places[place]:
        new = votes.candidates[count]
        new["token"], new["matched"], new["place"] = token, 0, place
        new["weight"] = 0
        for part in range(4):
            new["parts"][part] = 0
        count = votes.places[place] = count + 1
    candidate = votes.candidates[votes.places[place] - 1]
    candidate["weight"] += weight
    candidate["parts"][kind] += weight
    candidate["matched"] = max(candidate["matched"], matched)
    return count
