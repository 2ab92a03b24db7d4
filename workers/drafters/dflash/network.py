"""The DFlash network over packed blocks and a paged KV cache. Names match the checkpoints'.

A block is the anchor followed by mask tokens. Each layer's cache holds keys and values computed
from the target features. Every row of a block attends to that cache and to the block itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from workers.drafters.dflash.config import DFlashConfig
from workers.drafters.dflash.markov import ConfidenceHead, MarkovHead
from workers.drafters.heads.loading import layer_config
from workers.drafters.shortlist import shortlist
from workers.runtime.attention import PagedAttention, Rotation

Setting = Callable[..., Any]


class BlockAttention(nn.Module):
    """Unlike the target's attention, this layer also caches K and V for rows with no query."""

    def __init__(self, config: Any, layer: int, dflash: DFlashConfig) -> None:
        super().__init__()
        parts = qwen3.Qwen3Attention(config, layer)
        self.q_proj, self.k_proj, self.v_proj = parts.q_proj, parts.k_proj, parts.v_proj
        self.o_proj, self.q_norm, self.k_norm = parts.o_proj, parts.q_norm, parts.k_norm
        self._layer, self._head_size = layer, config.head_dim
        self._mask = dflash.attention(config.layer_types, layer)
        self._value_scale = dflash.setting("attention_value_scale", 1.0)
        sinks = dflash.setting("attention_sink_bias", dflash.setting("add_swa_attention_sink_bias"))
        heads = config.num_attention_heads
        self.attention_sink_bias = nn.Parameter(torch.empty(heads)) if sinks else None

    def write(self, x: Tensor, rotation: Rotation, paged: PagedAttention) -> None:
        key = _rotate(self.k_norm(self._heads(self.k_proj(x))), rotation)
        paged.write(self._layer, key, self._heads(self.v_proj(x)))

    def forward(self, x: Tensor, rotation: Rotation, paged: PagedAttention) -> Tensor:
        self.write(x, rotation, paged)
        query = _rotate(self.q_norm(self._heads(self.q_proj(x))), rotation)
        scale, sinks = self._head_size**-0.5, self.attention_sink_bias
        mixed = torch.as_tensor(paged.attend(self._layer, query, scale, *self._mask, sinks))
        mixed = mixed if self._value_scale == 1 else mixed * self._value_scale
        output: Tensor = self.o_proj(mixed.flatten(1)[None])
        return output

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[1], -1, self._head_size)


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part[0, :, None] for part in rotation)
    rotated: Tensor = heads * cos + qwen3.rotate_half(heads) * sin  # type: ignore[no-untyped-call]
    return rotated


class BlockConvolution(nn.Module):
    """DFlash2's pair of causal convolutions along a block, before and after a sublayer. A row's
    kernel is a fixed kernel per channel plus an input-dependent kernel per group of channels."""

    def __init__(self, width: int, setting: Setting) -> None:
        super().__init__()
        self._taps, self._group = setting("conv_kernel_size"), setting("conv_group_size")
        self._block = setting("block_size", 16)
        self.base_kernel = nn.Parameter(torch.empty(2, self._taps, width))
        self.kernel_projection = nn.Linear(width, 2 * self._taps * width // self._group, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        own = self.kernel_projection(x).repeat_interleave(self._group, dim=-1)
        kernels = self.base_kernel + own.reshape(-1, self._block, *self.base_kernel.shape)
        return self._convolve(sublayer(self._convolve(x, kernels[:, :, 0])), kernels[:, :, 1])

    def _convolve(self, x: Tensor, kernels: Tensor) -> Tensor:
        """`kernels` is [blocks, rows, taps, width]. Tap i multiplies the row i steps back."""
        blocks = x.reshape(len(kernels), self._block, -1)
        windows = functional.pad(blocks, (0, 0, self._taps - 1, 0)).unfold(1, self._taps, 1)
        return (windows.flip(-1).transpose(-1, -2) * kernels).sum(2).reshape(x.shape)


class Layer(nn.Module):
    def __init__(self, config: Any, layer: int, dflash: DFlashConfig) -> None:
        super().__init__()
        setting = dflash.setting
        width, convolves = config.hidden_size, setting("conv_kernel_size")
        self.self_attn = BlockAttention(config, layer, dflash)
        self.mlp = qwen3.Qwen3MLP(config)  # type: ignore[no-untyped-call]
        self.input_layernorm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = qwen3.Qwen3RMSNorm(width, config.rms_norm_eps)
        self.attention_conv = BlockConvolution(width, setting) if convolves else _no_convolution
        self.mlp_conv = BlockConvolution(width, setting) if convolves else _no_convolution

    def forward(self, x: Tensor, rotation: Rotation, paged: PagedAttention) -> Tensor:
        x = x + self.attention_conv(
            self.input_layernorm(x), lambda y: self.self_attn(y, rotation, paged)
        )
        return x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)


def _no_convolution(x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
    return sublayer(x)


class Selector(nn.Module):
    """DFlash2 rescores each row's top tokens by how well they follow the token chosen before."""

    def __init__(self, config: Any, setting: Setting) -> None:
        super().__init__()
        rank, self.top_k = setting("selector_rank"), setting("selector_top_k")
        self.predecessor_codebook = nn.Embedding(config.vocab_size, rank)
        self.successor_codebook = nn.Embedding(config.vocab_size, rank)
        self.hidden_projection = nn.Linear(config.hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, logits: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the candidate tokens, [blocks, rows, k], and their scores given each candidate of
        the previous row, [blocks, rows, previous k, k]. For the first row, all k previous
        candidates are the anchor."""
        top_logits, candidates = shortlist(logits, self.top_k)
        first = anchors[:, None, None].expand(-1, 1, self.top_k)
        before = self.predecessor_codebook(torch.cat([first, candidates[:, :-1]], dim=1))
        gated = before * self.hidden_projection(hidden)[:, :, None]
        return candidates, top_logits[:, :, None] + gated @ self.successor_codebook(candidates).mT


class Network(nn.Module):
    tokens: Tensor | None = None  # the target's id for each logit, if they differ

    def __init__(self, dflash: DFlashConfig) -> None:
        super().__init__()
        config, setting = layer_config(dflash, "qwen3"), dflash.setting
        self.config, self.block_size, self._first_row = config, dflash.block_size, dflash.first_row
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, dflash.draft_vocabulary, bias=False)
        self.layers: Any = nn.ModuleList(
            Layer(config, layer, dflash) for layer in range(config.num_hidden_layers)
        )
        self.norm = qwen3.Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.candidate_selector = Selector(config, setting) if setting("selector_rank") else None
        self.markov_head = MarkovHead(dflash) if setting("markov_rank") else None
        self.confidence_head = ConfidenceHead(dflash) if setting("enable_confidence_head") else None
        with torch.device("cpu"):  # not "meta": there are no weights to load into this module
            self.rotary_emb = qwen3.Qwen3RotaryEmbedding(config)
        self._embedding_scale = setting("input_embedding_scale", 1.0)
        self.logit_scale = setting("output_multiplier", 1.0) * setting("logit_scale", 1.0)
        self._logit_cap = setting("final_logit_softcapping", 0.0)

    def absorb(self, features: Tensor, positions: Tensor, paged: PagedAttention) -> None:
        """Writes the keys and values of `features`, [rows, hidden size], to the KV cache."""
        rotation = self.rotary_emb(features, positions[None])
        for layer in self.layers:
            layer.self_attn.write(features[None], rotation, paged)

    def forward(
        self, tokens: Tensor, positions: Tensor, paged: PagedAttention
    ) -> tuple[Tensor, Tensor]:
        """Returns the predicting rows' hidden states and logits, each [blocks, levels, ...]."""
        x = self.embed_tokens(tokens[None]) * self._embedding_scale
        rotation = self.rotary_emb(x, positions[None])
        for layer in self.layers:
            x = layer(x, rotation, paged)
        # On a strided input, torch would read the LM head once for each block.
        blocks = self.norm(x).reshape(-1, self.block_size, x.shape[-1])
        hidden = blocks[:, self._first_row :].contiguous()
        logits = self.lm_head(hidden)
        if self.logit_scale != 1:
            logits = logits.float() * self.logit_scale
        if self._logit_cap > 0:
            logits = torch.tanh(logits.float() / self._logit_cap) * self._logit_cap
        return hidden, logits
