"""A hash table from a context of up to two tokens to the tokens that are likely to follow it.

It is set-associative, as a processor's cache is: a key has `WAYS` possible places, and takes the
one that was least recently updated. So a lookup's time does not depend on how full the table is.
"""

from typing import Any

import numpy as np
from numba import carray, njit
from numba.extending import register_jitable
from numpy.typing import NDArray

from controller.protocol.arrays import Ints
from controller.protocol.forest import ANCHOR
from controller.protocol.observations import TOP_TOKENS, TopTokens
from workers.kernels.cpu.drafting.jit import borrowing, pointer, to_int

WAYS, SLOTS = 8, 16
ANY = -1  # in a context, in place of a token
MISSING = -1  # in place of a way

SET = np.dtype(
    [
        ("keys", np.int64, WAYS),  # 0 if empty
        ("updated", np.int64, WAYS),  # in which step
        ("rows", np.float32, WAYS),  # how many were added; older ones count for less
        ("tokens", np.int32, (WAYS, SLOTS)),
        ("mass", np.float32, (WAYS, SLOTS)),  # probabilities, summed over those rows; 0 if empty
    ]
)
Table = NDArray[np.void]  # of `SET`; its length is a power of two, or 0

OBSERVED = np.dtype(
    [
        *((name, np.int64) for name in ("tree", "rows", "previous", "anchor")),
        *((f"{table}{part}", np.int64) for table in ("own", "shared") for part in ("", "_sets")),
    ]
)

# What a row's weight is multiplied by, with each later row of the same context. Within a request,
# the latest rows say most, because they share the text around the anchor.
_OWN_DECAY, _SHARED_DECAY = np.float32(0.65), np.float32(0.98)


@register_jitable
def table_at(address: int, sets: int) -> Table:
    table: Table = carray(pointer(address), (sets,), SET)
    return table


@borrowing
def key_of(previous: int, token: int) -> int:
    return (previous + 2) << 32 | (token + 2)


@borrowing
def locate(table: Table, key: int) -> tuple[int, int]:
    """Returns the key's set, and its way or `MISSING`."""
    if not len(table):
        return 0, MISSING
    mixed = np.uint64(key ^ key >> 29) * np.uint64(0x9E3779B97F4A7C15)
    index = to_int(mixed >> np.uint64(40)) & (len(table) - 1)
    for way in range(WAYS):
        if table[index]["keys"][way] == key:
            return index, way
    return index, MISSING


@njit(cache=True, nogil=True)
def learn_step(
    requests: NDArray[np.void], tree: Ints, token: Ints, parent: Ints, top: TopTokens,
    seed: Table, step: int,
) -> None:  # fmt: skip
    """Adds a step's rows to the tables of their `requests`, which are `OBSERVED` records."""
    first_row = first_node = 0
    for request in requests:
        while first_node < len(tree) and tree[first_node] < request["tree"]:
            first_node += 1
        own = table_at(request["own"], request["own_sets"])
        shared = table_at(request["shared"], request["shared_sets"])
        for row in range(request["rows"] - 1, -1, -1):  # the likeliest come last, and count most
            previous, last = request["previous"], request["anchor"]
            if row:
                node = first_node + row - 1
                previous, last = (
                    last if parent[node] == ANCHOR else token[parent[node]],
                    token[node],
                )
            for key in key_of(previous, last), key_of(ANY, last), key_of(previous, ANY):
                _add(own, seed[:0], key, top, first_row + row, _OWN_DECAY, step)
            if len(shared):
                _add_shared(shared, seed, previous, last, top, first_row + row, step)
        first_row += request["rows"]


@njit(cache=True, nogil=True)
def learn_seed(table: Table, contexts: Ints, top: TopTokens) -> None:
    for row in range(len(contexts)):
        _add_shared(table, table[:0], contexts[row, 0], contexts[row, 1], top, row, row + 1)


@njit(cache=True, nogil=True)
def rehash(source: Table, target: Table) -> None:
    for index in range(len(source)):
        for way in range(WAYS):
            key = source[index]["keys"][way]
            if key != 0:
                destination = target[locate(target, key)[0]]
                _copy(source[index], way, destination, _least_recent(destination))


@borrowing
def _add_shared(
    table: Table, seed: Table, previous: int, last: int, top: TopTokens, row: int, step: int
) -> None:
    for key in key_of(previous, last), key_of(ANY, last), key_of(ANY, ANY):
        _add(table, seed, key, top, row, _SHARED_DECAY, step)


@borrowing
def _add(
    table: Table, seed: Table, key: int, top: TopTokens, row: int, decay: np.float32, step: int
) -> None:
    """Adds one row to a key. A key that is new starts from what the seed has for it."""
    index, way = locate(table, key)
    entry = table[index]
    if way == MISSING:
        way = _least_recent(entry)
        seed_index, seed_way = locate(seed, key)
        if seed_way == MISSING:
            entry["keys"][way], entry["rows"][way] = key, 0
            for slot in range(SLOTS):
                entry["tokens"][way, slot], entry["mass"][way, slot] = ANY, 0
        else:
            _copy(seed[seed_index], seed_way, entry, way)
    tokens, mass = entry["tokens"], entry["mass"]
    entry["updated"][way], entry["rows"][way] = step, entry["rows"][way] * decay + 1
    for slot in range(SLOTS):
        mass[way, slot] *= decay
    for rank in range(TOP_TOKENS):
        token, probability = int(top[row, rank]), top[row, TOP_TOKENS + rank]
        if not probability > 0.01:  # NaN too
            break
        # A token has two possible slots, so that adding it needs no search.
        slot, other = token & (SLOTS - 1), (token ^ (token >> 4 | 1)) & (SLOTS - 1)
        if tokens[way, slot] != token and (
            tokens[way, other] == token or mass[way, other] < mass[way, slot]
        ):
            slot = other
        if tokens[way, slot] == token:
            mass[way, slot] += probability
        elif mass[way, slot] < probability:
            tokens[way, slot], mass[way, slot] = token, probability


@borrowing
def _least_recent(entry: Any) -> int:
    oldest = 0
    for way in range(1, WAYS):
        if entry["updated"][way] < entry["updated"][oldest]:
            oldest = way
    return oldest


@borrowing
def _copy(source: Any, way: int, target: Any, to: int) -> None:
    target["keys"][to], target["updated"][to] = source["keys"][way], source["updated"][way]
    target["rows"][to] = source["rows"][way]
    for slot in range(SLOTS):
        target["tokens"][to, slot] = source["tokens"][way, slot]
        target["mass"][to, slot] = source["mass"][way, slot]
