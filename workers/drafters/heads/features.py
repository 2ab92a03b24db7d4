"""How a head's target features are stored, on their way from the verifier to the drafter."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workers.drafters.specs import Target
from workers.runtime.cache import Column
from workers.runtime.taps import HiddenTap

_BFLOAT16_BITS = torch.int16  # numpy has no bfloat16, and float16 lacks its range


def hidden_tap(
    name: str,
    width: int,
    layers: Sequence[int],
    project: Callable[[Tensor], Tensor],
    target: Target,
) -> HiddenTap:
    dtype = torch.float32 if target.device.is_cpu else target.weight_dtype
    stored = _BFLOAT16_BITS if dtype == torch.bfloat16 else dtype
    return HiddenTap(name, Column(width, stored), tuple(layers), lambda x: project(x).view(stored))


def as_floats(features: Tensor) -> Tensor:
    return features.view(torch.bfloat16) if features.dtype == _BFLOAT16_BITS else features
