"""Owns the arrays that the kernels work on. Each starts small, and grows up to its limit.

Growing replaces the array, so an `address` is valid only until the next call that adds something.
"""

import numpy as np

from controller.protocol.arrays import Ints
from workers.kernels.cpu.drafting import successors, text_index

_KEYS_PER_ROW = 2  # about the most new keys that a row brings
_MAX_LOAD = 0.5  # in a fuller table, too many sets overflow


class SuccessorTable:
    def __init__(self, max_bytes: int) -> None:
        """With too few bytes for one set, it stays empty."""
        self._max_sets = _power_of_two_within(max_bytes // successors.SET.itemsize)
        self._keys = 0  # an upper bound, so that they seldom have to be counted
        self._allocate(min(self._max_sets, 16))

    def reserve(self, rows: int) -> None:
        """Makes room for that many more rows. At its limit, they replace the oldest keys."""
        old, places = self.array, len(self.array) * successors.WAYS
        self._keys += _KEYS_PER_ROW * rows
        if self._keys > places and len(old) < self._max_sets:
            self._keys = int(np.count_nonzero(old["keys"])) + _KEYS_PER_ROW * rows
            if self._keys > _MAX_LOAD * places:
                sets = _power_of_two_within(int(2 * self._keys / _MAX_LOAD) // successors.WAYS)
                self._allocate(min(sets, self._max_sets))
                successors.rehash(old, self.array)

    def _allocate(self, sets: int) -> None:
        self.array = np.zeros(sets, successors.SET)
        self.address = self.array.ctypes.data, sets


class TextIndex:
    def __init__(self, max_bytes: int) -> None:
        """With too few bytes for one token, it stays empty."""
        self._max_tokens = _power_of_two_within(max_bytes // (4 * text_index.ROWS))
        self.length = 0
        self._allocate(0)

    def reserve(self, tokens: int) -> None:
        """Makes room for that many more tokens. At its limit, they replace the oldest."""
        capacity = self.array.shape[1]
        if self.length + tokens > capacity and capacity < self._max_tokens:
            text = self.array[0, : self.length].astype(np.int64)
            wanted = _power_of_two_within(2 * (self.length + tokens + 128))
            self._allocate(min(wanted, self._max_tokens))
            text_index.append(self.array, 0, text)

    def append(self, tokens: Ints) -> None:
        if self._max_tokens:
            self.reserve(len(tokens))
            text_index.append(self.array, self.length, tokens)
            self.length += len(tokens)

    def _allocate(self, capacity: int) -> None:
        self.array = np.zeros((text_index.ROWS, capacity), np.int32)
        self.address = self.array.ctypes.data, capacity


def _power_of_two_within(limit: int) -> int:
    return 1 << limit.bit_length() >> 1
