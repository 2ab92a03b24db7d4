"""Finds where a context has appeared in a text, in a time that its length does not affect.

The text is a ring buffer, in which each position links to the last one with the same hash of its
latest tokens, as in a compressor's sliding window. So the oldest text is overwritten first. A link
may be stale or a collision, which comparing the tokens shows.
"""

from typing import NamedTuple

import numpy as np
from numba import carray, njit
from numba.extending import register_jitable
from numpy.typing import NDArray

from controller.protocol.arrays import Ints
from workers.kernels.cpu.drafting.jit import borrowing, pointer, to_int

Array = NDArray[np.int32]

END = -1  # separates texts, and pads a short context
CONTEXT = 24  # tokens; a longer match is hardly a better predictor
MATCHES = 4  # the longest that a search keeps
_ORDERS = 1, 2, 4, 10  # the numbers of tokens that are hashed
_TOKENS, _LINKS, _HEADS, ROWS = 0, 1, 1 + len(_ORDERS), 1 + 2 * len(_ORDERS)
_CANDIDATES = 8  # the latest positions that are tried for each order

# A reply that copies text is followed by a cursor, so that it finds its place after an edit.
NEAR = 32  # positions from the cursor on, in which even a short match is likely to be the place
_MOVES_NEAR, _MOVES_FAR = 3, 8  # the lengths of match that move the cursor
MAX_LAG = 16  # tokens without such a match, after which the place is lost
_FOLLOWED = 64  # of the new tokens, the last


class Index(NamedTuple):
    array: Array  # [ROWS, a power of two]
    length: int  # of all the text so far; position p is in column p % the array's width


@register_jitable
def index_at(address: int, capacity: int, length: int) -> Index:
    return Index(carray(pointer(address), (ROWS, capacity), np.int32), length)


@borrowing
def token_at(index: Index, position: int) -> int:
    if not max(index.length - index.array.shape[1], 0) <= position < index.length:
        return END
    token: int = to_int(index.array[_TOKENS, position & (index.array.shape[1] - 1)])
    return token


@borrowing
def read_context(index: Index, context: Array) -> None:
    """A context has the last `CONTEXT` tokens, the latest first."""
    for back in range(CONTEXT):
        context[back] = token_at(index, index.length - 1 - back)


@njit(cache=True, nogil=True)
def append(array: Array, length: int, tokens: Ints) -> None:
    mask = array.shape[1] - 1
    for token in tokens:
        column, hashed, back = length & mask, np.uint64(0), 0
        array[_TOKENS, column] = token
        for level, order in enumerate(_ORDERS):
            while back < order:
                hashed, back = _mix(hashed, array[_TOKENS, (length - back) & mask]), back + 1
            head = _bucket(hashed, mask)
            array[_LINKS + level, column] = array[_HEADS + level, head]
            array[_HEADS + level, head] = column
        length += 1


@njit(cache=True, nogil=True)
def append_and_follow(
    array: Array, length: int, tokens: Ints, cursor: int, lag: int
) -> tuple[int, int]:
    """Appends tokens of the reply. Returns the position of the token that it would copy next, and
    how many tokens it has had since it last copied."""
    skipped = max(len(tokens) - _FOLLOWED, 0)
    append(array, length, tokens[:skipped])
    context, found = np.empty(CONTEXT, np.int32), np.empty((2, MATCHES), np.int64)
    for new in range(skipped, len(tokens)):
        append(array, length + new, tokens[new : new + 1])
        index, near = Index(array, length + new + 1), cursor if lag < MAX_LAG else -NEAR
        read_context(index, context)
        lag += 1
        if search(index, context, 1, near, found):
            position, matched = found[0, 0], found[1, 0]
            if matched >= (_MOVES_NEAR if near <= position < near + NEAR else _MOVES_FAR):
                cursor, lag = position, 0
    return cursor, lag


@borrowing
def search(index: Index, context: Array, shortest: int, near: int, found: Ints) -> int:
    """Fills `found`, [2, MATCHES], with the positions that follow the longest matches, and their
    lengths. Returns how many. Ties go to those from `near` on, and then to the latest."""
    array, count, mask = index.array, 0, index.array.shape[1] - 1
    for position in range(max(near, 1), min(near + NEAR, index.length)):
        if array[_TOKENS, (position - 1) & mask] == context[0]:
            count = _keep(found, count, position, _matched(index, context, position))
    longer = CONTEXT + 1  # matches of this length were found through a higher order
    for level in range(len(_ORDERS) - 1, -1, -1):
        order, hashed = _ORDERS[level], np.uint64(0)
        enough = count == MATCHES and found[1, count - 1] >= longer - 1
        if order < shortest or enough or (count and found[1, 0] > 3 * longer):
            break
        for back in range(order):
            hashed = _mix(hashed, context[back])
        column, later = array[_HEADS + level, _bucket(hashed, mask)], index.length + 1
        for _ in range(_CANDIDATES):
            position = index.length - ((index.length - 1 - column) & mask)
            if not 0 < position < later:
                break
            matched = _matched(index, context, position)
            if order <= matched < longer and not near <= position < near + NEAR:
                count = _keep(found, count, position, matched)
            column, later = array[_LINKS + level, column], position
        longer = order
    return count


@borrowing
def _matched(index: Index, context: Array, position: int) -> int:
    """Returns how many of the tokens before `position` are the context's. 0 at a text's end."""
    if token_at(index, position) == END:
        return 0
    mask = index.array.shape[1] - 1
    longest = min(position - max(index.length - mask - 1, 0), CONTEXT)
    matched = 0
    while matched < longest:
        token = index.array[_TOKENS, (position - 1 - matched) & mask]
        if token != context[matched] or token == END:
            break
        matched += 1
    return matched


@borrowing
def _keep(found: Ints, count: int, position: int, matched: int) -> int:
    """Inserts a match by its length, after its equals."""
    if not matched:
        return count
    place = count
    while place and found[1, place - 1] < matched:
        if place < MATCHES:
            found[0, place], found[1, place] = found[0, place - 1], found[1, place - 1]
        place -= 1
    if place < MATCHES:
        found[0, place], found[1, place] = position, matched
    return min(count + 1, MATCHES)


@borrowing
def _mix(hashed: np.uint64, token: int) -> np.uint64:
    return (hashed + np.uint64(token + 2)) * np.uint64(0x9E3779B97F4A7C15)


@borrowing
def _bucket(hashed: np.uint64, mask: int) -> int:
    bucket: int = to_int(hashed >> np.uint64(36)) & mask
    return bucket
