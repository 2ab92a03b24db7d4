"""Loads a DFlash checkpoint's two parts: the verifier's projection and the drafter's network."""

import torch
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from workers.checkpoints.architectures import QWEN3
from workers.checkpoints.checkpoint import MASK_EMBEDDING
from workers.drafters.dflash.config import DFlashConfig
from workers.drafters.dflash.network import Network
from workers.drafters.heads import loading
from workers.drafters.heads.features import hidden_tap
from workers.drafters.specs import Target
from workers.runtime.device import Device
from workers.runtime.taps import HiddenTap


class Projection(nn.Module):
    def __init__(self, dflash: DFlashConfig) -> None:
        super().__init__()
        inputs = len(dflash.target_layers) * dflash.target.config["hidden_size"]
        self.fc = nn.Linear(inputs, width := dflash.setting("hidden_size"), bias=False)
        self.hidden_norm = Qwen3RMSNorm(width, dflash.setting("rms_norm_eps", 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        feature: Tensor = self.hidden_norm(self.fc(x))
        return feature


def load_network(dflash: DFlashConfig, device: Device, dtype: str) -> Network:
    with torch.device("meta"):
        network, projection = Network(dflash), Projection(dflash)
    weights, name = loading.read_head(dflash), dflash.checkpoint.name
    network.tokens = loading.take_tokens(weights, dflash, device)
    if dflash.options.strict:
        loading.check_all_used(weights, (network, projection), name)
    weights = loading.with_borrowed(weights, dflash.target)
    if (file := dflash.checkpoint.folder / MASK_EMBEDDING).exists():
        trained = torch.load(file, "cpu", weights_only=True)
        table = weights["embed_tokens.weight"] = weights["embed_tokens.weight"].clone()
        mask = trained["embedding"] if isinstance(trained, dict) else trained
        table[dflash.setting("mask_token_id")] = mask.flatten()
    stored = loading.drafter_dtype(weights, dtype)
    loading.fill(network, weights, name, device, stored, QWEN3, network.config.hidden_act)
    return network


def load_tap(dflash: DFlashConfig, target: Target) -> HiddenTap:
    with torch.device("meta"):
        projection = Projection(dflash)
    weights, width = loading.read_head(dflash), projection.fc.out_features
    stored = loading.tap_dtype(weights, target)
    loading.fill(projection, weights, dflash.checkpoint.name, target.device, stored, QWEN3)
    return hidden_tap(dflash.feature, width, dflash.tapped_layers, projection, target)
