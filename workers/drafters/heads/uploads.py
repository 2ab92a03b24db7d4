"""Brings a call's features into the input buffer of a CUDA graph."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from workers.drafters.heads.drafter import Unread
from workers.drafters.heads.features import as_floats
from workers.runtime.staging import Uploads


class FeatureBuffer:
    def __init__(self, like: Tensor, rows: int, width: int) -> None:
        self.rows = like.new_zeros(rows, width)
        self._uploads = Uploads(like.device)

    def tables(self, unread: Sequence[Unread]) -> list[tuple[Tensor, list[Unread]]]:
        """Groups the features by their table, which each verifier sends in one piece. A table on
        the host is copied to the device."""
        groups = [list(same) for _, same in groupby(unread, lambda own: id(own.table))]
        return [(self._on_device(same[0].table), same) for same in groups]

    def gather(self, table: Tensor, sources: Tensor) -> None:
        """Runs outside the graph, because the table's address changes."""
        self.rows[: len(sources)] = as_floats(table.index_select(0, sources))

    def _on_device(self, table: Any) -> Tensor:
        return table if isinstance(table, Tensor) else self._uploads.start(table)
