"""Inside a vLLM worker: computes the features that drafters declare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.registry import resolve_drafter
from workers.runtime.device import Device
from workers.runtime.taps import HiddenTap, VerdictTap, top_tokens

_HEAD_ROWS = 256  # prompt rows per call of the LM head, because logits are large


@dataclass(frozen=True)
class LoadedTarget:
    config: Any
    device: Device
    weight_dtype: torch.dtype


class FeatureExtractor:
    def __init__(self, checkpoint: Checkpoint, drafters: Sequence[str], target: LoadedTarget):
        specs = [resolve_drafter(name, checkpoint) for name in drafters]
        self.taps = list({tap.name: tap for s in specs for tap in s.taps(target)}.values())
        hidden = [tap for tap in self.taps if isinstance(tap, HiddenTap)]
        self._normed = target.config.num_hidden_layers  # every model returns this layer's output
        self.layers = sorted({layer for tap in hidden for layer in tap.layers} - {self._normed})
        self._dtype = torch.float32 if target.device.is_cpu else target.weight_dtype

    @torch.inference_mode()
    def compute(
        self, outputs: Sequence[Tensor], final: Tensor, head: Callable[[Tensor], Tensor],
        logits: Tensor, sampled: list[int],
    ) -> dict[str, Tensor]:  # fmt: skip
        """Returns each tap's features. `outputs` are the hidden states of `self.layers`, and `head`
        computes logits from the `final` hidden states. `logits` covers the rows in `sampled`."""
        by_layer, columns = dict(zip(self.layers, outputs, strict=True)), {}
        by_layer[self._normed] = final
        for tap in self.taps:
            if isinstance(tap, HiddenTap):
                joined = torch.cat([by_layer[layer][: len(final)] for layer in tap.layers], dim=-1)
                column = tap.project(joined.to(self._dtype)).to(tap.column.dtype)
            elif not isinstance(tap, VerdictTap) and tap.in_prompt and len(sampled) < len(final):
                column = torch.cat(
                    [top_tokens(head(rows), tap.count) for rows in torch.split(final, _HEAD_ROWS)]
                )
            else:
                column = final.new_zeros(len(final), 2 * tap.count, dtype=torch.float32)
                column[sampled] = top_tokens(logits, tap.count)
            columns[tap.name] = column
        return columns
