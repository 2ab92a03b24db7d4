"""What EAGLE-3 and MTP have in common. Row i reads a state for position i and the token at i + 1,
and predicts the token at i + 2. That state is the target's, or below a node the head's own."""

from typing import Any

import torch
from torch import Tensor, nn

from workers.drafters.heads.beam import Prediction
from workers.runtime.attention import PagedAttention, Rows
from workers.runtime.cache import CacheShape


class Network(nn.Module):
    config: Any
    head_size: int  # of a cached key
    tokens: Tensor | None = None  # the target's id for each logit, if they differ
    capturable = True

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, paged: PagedAttention
    ) -> Tensor:
        """Returns the rows' own states, [rows, hidden size], and writes the KV cache."""
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, states: Tensor) -> Prediction:
        return Prediction.of(self.logits(states), self.tokens)

    def cache_shape(self, dtype: torch.dtype) -> CacheShape:
        config = self.config
        return CacheShape(
            config.num_hidden_layers, config.num_key_value_heads, self.head_size, dtype
        )


class LastLevel(PagedAttention):
    """Runs only some `rows` of a pass, whose other rows are already in the cache. The kernels need
    a node's ancestors in its own span, so those take part with a query of zeros."""

    def __init__(self, whole: PagedAttention, rows: Tensor, size: int) -> None:
        """`whole` attends for `size` rows, and writes to the slots of `rows` alone."""
        self._whole, self._rows, self._size = whole, rows, size

    def write(self, layer: int, key: Rows, value: Rows) -> None:
        self._whole.write(layer, key, value)

    def rotate_and_write(self, layer: int, projected: Rows, heads: Any, rotation: Any) -> Rows:
        return self._whole.rotate_and_write(layer, projected, heads, rotation)

    def attend(
        self, layer: int, query: Rows, scale: float, window: int, causal: bool,
        sinks: Tensor | None = None,
    ) -> Rows:  # fmt: skip
        own = torch.as_tensor(query)
        padded = own.new_zeros(self._size, *own.shape[1:]).index_copy_(0, self._rows, own)
        mixed = self._whole.attend(layer, padded, scale, window, causal, sinks)
        return mixed[self._rows if isinstance(mixed, Tensor) else self._rows.numpy()]
