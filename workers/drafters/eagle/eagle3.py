"""EAGLE-3's network, and the projection that a verifier runs for it. Names match speculators'."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from workers.checkpoints.architectures import ARCHITECTURES
from workers.drafters.eagle.network import Network
from workers.drafters.heads import loading
from workers.drafters.heads.config import HeadConfig
from workers.drafters.heads.features import hidden_tap
from workers.drafters.specs import Target
from workers.runtime.attention import PagedAttention, Rotation
from workers.runtime.device import Device
from workers.runtime.taps import HiddenTap


class _Parts:
    """Builds transformers' blocks for the head's family."""

    def __init__(self, head: HeadConfig) -> None:
        family = ARCHITECTURES[head.setting("model_type", "llama")]
        self.architecture = replace(family, sliding_window=True)  # any head may have one
        self.config = loading.layer_config(head, self.architecture.model_type)
        self._classes = import_module(self.architecture.module)

    def norm(self, width: int) -> Any:
        return self.build("norm", width, self.config.rms_norm_eps)

    def build(self, role: str, *arguments: Any) -> Any:
        return getattr(self._classes, getattr(self.architecture, role))(*arguments)


class Projection(nn.Module):
    """From the concatenated outputs of some target layers to one state."""

    def __init__(self, head: HeadConfig, count: int) -> None:
        super().__init__()
        parts, width = _Parts(head), head.target.config["hidden_size"]
        self.fc = nn.Linear(count * width, parts.config.hidden_size, bias=False)
        self.input_norm = parts.norm(count * width) if head.setting("norm_before_fc") else None
        each = [parts.norm(width) for _ in range(count)] if head.setting("fc_norm") else []
        self.fc_norm = nn.ModuleList(each)

    def forward(self, x: Tensor) -> Tensor:
        x = self.input_norm(x) if self.input_norm else x
        if norms := self.fc_norm:
            x = torch.cat(
                [n(own) for n, own in zip(norms, x.chunk(len(norms), -1), strict=True)], -1
            )
        state: Tensor = self.fc(x)
        return state


class Layer(nn.Module):
    """A decoder layer. The first attends from the token's embedding and the state side by side."""

    def __init__(self, parts: _Parts, index: int, norm_before_residual: bool) -> None:
        super().__init__()
        width, self._norm_before_residual = parts.config.hidden_size, norm_before_residual
        self.self_attn = parts.build("attention", parts.config, index)
        self.mlp = parts.build("mlp", parts.config)
        self.input_layernorm, self.post_attention_layernorm = parts.norm(width), parts.norm(width)
        self.hidden_norm = None if index else parts.norm(width)
        for name in () if index else ("q_proj", "k_proj", "v_proj"):
            narrow = getattr(self.self_attn, name)
            wide = nn.Linear(2 * width, narrow.out_features, narrow.bias is not None)
            setattr(self.self_attn, name, wide)
        types = getattr(parts.config, "layer_types", None)
        sliding = types and types[index] == "sliding_attention"
        self.self_attn.sliding_window = parts.config.sliding_window if sliding else None

    def forward(
        self, embedded: Tensor, x: Tensor, rotation: Rotation, paged: PagedAttention
    ) -> Tensor:
        if self.hidden_norm:
            normed = self.hidden_norm(x)
            x = normed if self._norm_before_residual else x
            inputs = torch.cat([self.input_layernorm(embedded), normed], -1)
        else:
            inputs = self.input_layernorm(x)
        x = x + self.self_attn(inputs, rotation, paged)[0]
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output


class Eagle3(Network):
    def __init__(self, head: HeadConfig) -> None:
        super().__init__()
        parts, before = _Parts(head), head.setting("norm_before_residual", head.from_speculators)
        config = self.config = parts.config
        self.architecture, self.head_size = parts.architecture, config.head_dim
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Layer(parts, i, before) for i in range(config.num_hidden_layers)
        )
        self.norm = parts.norm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, head.draft_vocabulary, bias=False)
        with torch.device("cpu"):  # not "meta": there are no weights to load into this module
            self.rotary_emb = LlamaRotaryEmbedding(config)
        self._norm_output = head.setting("norm_output", False)
        self._logit_scale = head.setting("logit_scale", 1.0)

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, paged: PagedAttention
    ) -> Tensor:
        embedded, x = self.embed_tokens(tokens[None]), states[None]
        rotation = self.rotary_emb(x, positions[None])
        for layer in self.layers:
            x = layer(embedded, x, rotation, paged)
        own: Tensor = self.norm(x[0]) if self._norm_output else x[0]
        return own

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(states if self._norm_output else self.norm(states))
        return logits if self._logit_scale == 1 else logits * self._logit_scale


def load_network(
    head: HeadConfig, layers: Sequence[int], device: Device, dtype: str, strict: bool
) -> tuple[Network, torch.dtype]:
    with torch.device("meta"):
        network, projection = Eagle3(head), Projection(head, len(layers))
    weights, name = loading.read_head(head), head.checkpoint.name
    network.tokens = loading.take_tokens(weights, head, device)
    if strict:
        loading.check_all_used(weights, (network, projection), name)
    weights = loading.with_borrowed(weights, head.target)
    stored, activation = loading.drafter_dtype(weights, dtype), network.config.hidden_act
    loading.fill(network, weights, name, device, stored, network.architecture, activation)
    return network, stored


def load_tap(head: HeadConfig, layers: Sequence[int], target: Target) -> HiddenTap:
    with torch.device("meta"):
        projection = Projection(head, len(layers))
    weights, width = loading.read_head(head), projection.fc.out_features
    stored, architecture = loading.tap_dtype(weights, target), _Parts(head).architecture
    loading.fill(projection, weights, head.checkpoint.name, target.device, stored, architecture)
    return hidden_tap(head.feature, width, layers, projection, target)
