"""Writes small heads with random weights for a target, for checks that need no download."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.dflash import loading, network
from workers.drafters.dflash.spec import DFlashSpec
from workers.drafters.eagle import eagle3 as eagle
from workers.drafters.eagle import mtp
from workers.drafters.eagle.mtp_layout import MtpLayout
from workers.drafters.eagle.spec import Eagle3Spec

_LAYERS = {
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "intermediate_size": 64,
}  # fmt: skip


def eagle3(target: str, folder: Path) -> str:
    """It drafts every second token of the vocabulary."""
    size = Checkpoint.find(target).config["vocab_size"] // 2
    own = {"model_type": "llama", "draft_vocab_size": size, "eagle_aux_hidden_state_layer_ids": [1]}
    head = Eagle3Spec(*_described(target, folder, own), "").head
    weights = _random(eagle.Eagle3(head), eagle.Projection(head, 1)) | {"d2t": torch.arange(size)}
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def dflash(target: str, folder: Path, **settings: Any) -> str:
    own = {"mask_token_id": 1, "block_size": 4, "target_layer_ids": [0], **settings}
    config = DFlashSpec(*_described(target, folder, own), "").config
    save_file(
        _random(network.Network(config), loading.Projection(config)), folder / "model.safetensors"
    )
    return str(folder)


def dspark(target: str, folder: Path) -> str:
    heads = {"markov_rank": 8, "enable_confidence_head": True, "confidence_head_with_markov": True}
    return dflash(target, folder, architectures=["Qwen3DSparkModel"], block_size=3, **heads)


def with_mtp(target: str, folder: Path) -> str:
    """Returns a copy of the target with a prediction layer after its last."""
    checkpoint = Checkpoint.find(str(shutil.copytree(target, folder, dirs_exist_ok=True)))
    layer = mtp.Mtp(mtp.layer_config(checkpoint), MtpLayout(checkpoint).class_prefix)
    prefix = f"model.layers.{checkpoint.config['num_hidden_layers']}."
    weights = {
        prefix + "shared_head." * (name == "norm.weight") + name.removeprefix("layer."): weight
        for name, weight in _random(layer).items()
        if name not in ("embed_tokens.weight", "lm_head.weight")
    }
    save_file(weights, folder / "mtp.safetensors")
    config = checkpoint.read_json("config.json") | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _described(target: str, folder: Path, own: dict[str, Any]) -> tuple[Checkpoint, Checkpoint]:
    theirs = Checkpoint.find(target)
    sizes = {name: theirs.config[name] for name in ("vocab_size", "hidden_size")}
    named = {} if "draft_vocab_size" in own else {"architectures": ["DFlashDraftModel"]}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(sizes | _LAYERS | named | own))
    return theirs, Checkpoint.find(str(folder))


def _random(*modules: nn.Module) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    shapes = {name: w.shape for module in modules for name, w in module.state_dict().items()}
    return {n: 0.2 * torch.randn(s, generator=generator) + (len(s) == 1) for n, s in shapes.items()}
