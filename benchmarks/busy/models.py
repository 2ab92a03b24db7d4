"""Models that have a shape and no weights. Each stands in for a loader of the product."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch

from cost_models.published import QWEN3_8B
from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.dflash.config import DFlashConfig
from workers.drafters.dflash.passes import feature_type
from workers.drafters.specs import Target
from workers.runtime.cache import Column
from workers.runtime.device import Device
from workers.runtime.model import Model
from workers.runtime.parallel.group import Group
from workers.runtime.taps import HiddenTap

_DTYPE = torch.bfloat16


class EmptyModel(Model):
    def __init__(
        self, checkpoint: Checkpoint, device: Device, dtype: str, group: Group | None = None
    ) -> None:
        self.checkpoint, self.device, self.group = checkpoint, device, group
        self.config = _with_tiny_cache(checkpoint)
        self.weights, self.weight_bytes = "none", int(QWEN3_8B.weight_bytes)
        self.weight_dtype, self.precision = _DTYPE, "bfloat16"
        self._head_size = self.config.head_dim

    def tap(self, layers: Collection[int]) -> dict[int, torch.Tensor]:
        return {}


def empty_network(dflash: DFlashConfig, device: Device, dtype: str) -> Any:
    return SimpleNamespace(
        config=_with_tiny_cache(dflash.checkpoint),
        block_size=dflash.setting("block_size"),
        norm=torch.nn.RMSNorm(1, dtype=_DTYPE),
        candidate_selector=None,
    )


def empty_tap(dflash: DFlashConfig, target: Target) -> HiddenTap:
    """Its column has the real size, because the host reads and sends features."""
    column = Column(target.config.hidden_size, feature_type(_DTYPE))
    return HiddenTap(dflash.feature, column, dflash.target_layers, torch.nn.Identity())


def _with_tiny_cache(checkpoint: Checkpoint) -> SimpleNamespace:
    """The host's work depends on the heads and the pages, and never on what a page holds."""
    return SimpleNamespace(**checkpoint.config | {"num_hidden_layers": 1, "head_dim": 1})
