"""Swaps the layers of a transformers model for ones that run the CPU kernels.

Weights keep their stored width and are widened in registers, so a step reads half the memory of a
float32 model and can still compute in float32.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from workers.kernels.cpu import dense, simd
from workers.kernels.cpu.dense import Array
from workers.runtime.cpu_attention import CpuAttention, Rotation

_FORMATS = {
    torch.float32: np.float32,
    torch.bfloat16: simd.BFLOAT16_BITS,
    torch.float16: simd.FLOAT16_BITS,
    torch.int32: simd.BFLOAT16_PAIR,
}


class Precision(NamedTuple):
    weights: torch.dtype
    rounds_inputs: bool = False  # to bfloat16, in the matrix products, which doubles their speed


class CpuLayer(nn.Module):
    """Calls go straight to `forward`, with no hooks. Streaming the weights leaves the processor's
    caches cold, so every line of Python between two kernels is slow."""

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]

    def forward(self, x: Tensor) -> Tensor:
        rows = self.of_rows(_rows(x))
        return torch.from_numpy(rows.reshape(*x.shape[:-1], rows.shape[1]))

    def of_rows(self, x: Array) -> Array:
        raise NotImplementedError


class PackedLinear(CpuLayer):
    def __init__(
        self, weight: Tensor, bias: Tensor | None, precision: Precision, gated: bool = False
    ) -> None:
        """If `gated`, `weight` is a gate above an up projection, for `silu(gate(x)) * up(x)`."""
        super().__init__()
        self.out_features, self.in_features = len(weight) // (1 + gated), weight.shape[1]
        self._gated, self._threads = gated, numba.get_num_threads()
        self._paired = precision.rounds_inputs and self.in_features % 2 == 0
        weight = weight.detach().to(precision.weights).contiguous()
        weight = _alternate_halves(weight) if gated else weight
        self._panels = _panels(weight.view(torch.int32) if self._paired else weight)
        self._bias = np.zeros(len(self._panels) * simd.PANEL, np.float32)
        if bias is not None:
            self._bias[: len(bias)] = bias.detach().float().numpy()

    def multiply(self, x: Array) -> Array:
        """The product, with its columns padded to whole panels."""
        inputs = dense.to_pairs(x) if self._paired else x
        product: Array = dense.linear(inputs, self._panels, self._bias, self._gated, self._threads)
        return product

    def of_rows(self, x: Array) -> Array:
        return self.multiply(x)[:, : self.out_features]


def _alternate_halves(weight: Tensor) -> Tensor:
    """A panel of the upper half's rows, then one of the lower half's, and so on."""
    height, depth = len(weight) // 2, weight.shape[1]
    halves = functional.pad(weight.view(2, height, depth), (0, 0, 0, -height % simd.PANEL))
    return halves.view(2, -1, simd.PANEL, depth).transpose(0, 1).reshape(-1, depth)


def _panels(weight: Tensor) -> dense.Panels:
    halves = 2 if weight.dtype == torch.bfloat16 else 1  # whose columns alternate
    padded = functional.pad(weight, (0, 0, 0, -len(weight) % simd.PANEL))
    by_input = padded.view(-1, halves, simd.PANEL // halves, weight.shape[1]).permute(0, 3, 2, 1)
    panels = by_input.reshape(len(by_input), -1, simd.PANEL).contiguous()
    return panels.view(torch.uint8).numpy().view(_FORMATS[weight.dtype])


class GatedMlp(CpuLayer):
    """`down(silu(gate(x)) * up(x))`, with the gate and up projections as one product."""

    def __init__(self, gate_up: Tensor, down: Tensor, precision: Precision) -> None:
        super().__init__()
        # A tuple, because looking up a registered submodule is slow for a call this frequent.
        self._products = (
            PackedLinear(gate_up, None, precision, gated=True),
            PackedLinear(down, None, precision),
        )

    def of_rows(self, x: Array) -> Array:
        gate_up, down = self._products
        return down.of_rows(gate_up.multiply(x))


class SelfAttention(nn.Module):
    """An attention block, with its three input projections as one product."""

    def __init__(self, block: Any, precision: Precision) -> None:
        super().__init__()
        inputs = block.q_proj, block.k_proj, block.v_proj
        bias = None if block.q_proj.bias is None else torch.cat([part.bias for part in inputs])
        self._products = (
            PackedLinear(torch.cat([part.weight for part in inputs]), bias, precision),
            PackedLinear(block.o_proj.weight, block.o_proj.bias, precision),
        )
        self.head_dim = block.head_dim
        heads, kv_heads = (len(part.weight) // self.head_dim for part in inputs[:2])
        self._layer, self._scale = block.layer_idx, block.scaling
        self._window = getattr(block, "sliding_window", None) or 0
        self._norms = np.zeros((heads + kv_heads, 0), np.float32), 0.0
        if hasattr(block, "q_norm"):
            norms = [block.q_norm.weight] * heads + [block.k_norm.weight] * kv_heads
            weights = torch.stack(norms).detach().float().numpy()
            self._norms = weights, block.q_norm.variance_epsilon

    def forward(
        self, hidden_states: Tensor, position_embeddings: Rotation, paged: CpuAttention, **_: Any
    ) -> tuple[Tensor, None]:
        mixed = self.of_rows(_rows(hidden_states), position_embeddings, paged)
        return torch.from_numpy(mixed[None]), None

    def of_rows(self, x: Array, rotation: Rotation, paged: CpuAttention) -> Array:
        inputs, output = self._products
        query = paged.store(self._layer, inputs.multiply(x), self._norms, rotation)
        mixed = paged.attend_rows(self._layer, query, self._scale, self._window, True)
        return output.of_rows(mixed.reshape(len(x), -1))


class DenseLayer(nn.Module):
    """A decoder layer whose blocks hand each other arrays. Going through tensors and transformers'
    wrappers between them would add a tenth to a step of one row."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._blocks = (
            layer.input_layernorm, layer.self_attn, layer.post_attention_layernorm, layer.mlp
        )  # fmt: skip

    def forward(
        self, hidden: Tensor, position_embeddings: Rotation, paged: CpuAttention, **_: Any
    ) -> Tensor:
        first_norm, attention, second_norm, mlp = self._blocks
        x = hidden.numpy()[0]
        x = x + attention.of_rows(first_norm.of_rows(x), position_embeddings, paged)
        x += mlp.of_rows(second_norm.of_rows(x))
        return torch.from_numpy(x[None])


class Experts(nn.Module):
    def __init__(self, gate_up: Tensor, down: Tensor, precision: Precision) -> None:
        super().__init__()
        self._experts = [
            GatedMlp(*weights, precision) for weights in zip(gate_up, down, strict=True)
        ]

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are [rows, experts for each row]."""
        mixed = torch.zeros_like(x)
        for expert in np.unique(chosen.numpy()).tolist():
            rows, rank = torch.where(chosen == expert)
            mixed.index_add_(0, rows, self._experts[expert](x[rows]) * weights[rows, rank, None])
        return mixed


class RmsNorm(CpuLayer):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self._weight, self._epsilon = weight.detach().float().numpy().copy(), epsilon

    def of_rows(self, x: Array) -> Array:
        normalised: Array = dense.rms_norm(x, self._weight, self._epsilon)
        return normalised


class Embedding(nn.Module):
    def __init__(self, weight: Tensor, precision: Precision) -> None:
        super().__init__()
        # A copy, so that the checkpoint's file is no longer mapped into memory.
        self._table = weight.detach().to(precision.weights, copy=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self._table[tokens].float()


def _rows(x: Tensor) -> Array:
    return np.ascontiguousarray(x.numpy()).reshape(-1, x.shape[-1])


def join_blocks(layers: nn.ModuleList) -> None:
    """For the packed layers of a model that is not sharded."""
    for index, layer in enumerate(layers):
        if isinstance(layer.mlp, GatedMlp):
            layers[index] = DenseLayer(layer)


def pack_for_cpu(module: Any, precision: Precision, silu: bool = True) -> nn.Module:
    """`module` or its replacement, with matrices as `precision` says and all else as float32.

    `silu` says whether the model's gated MLPs use that activation, which the kernel fuses.
    """
    kind = type(module).__name__ if type(module).__module__.startswith("transformers.") else ""
    if isinstance(module, nn.Linear):
        return PackedLinear(module.weight, module.bias, precision)
    if isinstance(module, nn.Embedding):
        return Embedding(module.weight, precision)
    if kind.endswith("RMSNorm"):
        return RmsNorm(module.weight, module.variance_epsilon)
    if kind.endswith("Attention"):
        return SelfAttention(module, precision)
    if kind.endswith("MLP") and silu and module.gate_proj.bias is None:
        gate_up = torch.cat([module.gate_proj.weight, module.up_proj.weight])
        return GatedMlp(gate_up, module.down_proj.weight, precision)
    if kind.endswith("Experts") and silu:
        return Experts(module.gate_up_proj, module.down_proj, precision)

    for name, child in module.named_children():
        setattr(module, name, pack_for_cpu(child, precision, silu))
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.to(torch.float32, copy=True)
    kept: nn.Module = module
    return kept
