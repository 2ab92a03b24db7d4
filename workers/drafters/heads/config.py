"""Reads a head's config in any of its published layouts, and checks it against the target."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from workers.checkpoints.architectures import STATIC_ROPE_TYPES, rope_of
from workers.checkpoints.checkpoint import Checkpoint
from workers.errors import StartupError

Kind = Literal["EAGLE-3", "DFlash", "DSpark"]

_SECTIONS = "transformer_layer_config", "eagle_config", "dflash_config", "dspark_config"
_SPECULATORS: dict[str, Kind] = {
    "eagle3": "EAGLE-3", "dflash": "DFlash", "dflash2": "DFlash", "dspark": "DSpark",
}  # fmt: skip

# Keys of every head: those that transformers' Llama and Qwen3 layers read, and then dcut's.
_UNDERSTOOD = {
    *_SECTIONS, "attention_bias", "head_dim", "hidden_act", "hidden_size", "intermediate_size",
    "layer_types", "max_position_embeddings", "max_window_layers", "mlp_bias",
    "num_attention_heads", "num_hidden_layers", "num_key_value_heads", "rms_norm_eps",
    "rope_parameters", "rope_scaling", "rope_theta", "sliding_window", "use_sliding_window",
    "vocab_size", "draft_vocab_size", "logit_scale", "num_target_layers", "target_hidden_size",
    "target_num_hidden_layers",
}  # fmt: skip
# Keys that are understood only with this value. Any other key is taken to be off if it is empty.
_ONLY = {
    "is_neox_style": True, "partial_rotary_factor": 1, "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True, "attention_mode": "gqa",
    "next_layer_regular": True, "parallel_draft_step": 1, "projector_type": "dspark",
}  # fmt: skip
_DESCRIPTIVE = re.compile(
    r"_.*|(bos|eos|pad)_token_id|architectures|auto_map|(torch_)?dtype|use_cache|return_dict|"
    r"tie_word_embeddings|initializer_range|pretraining_tp|num_anchors|max_anchors|has_.*|"
    r"speculators_.*|id2label|label2id|(.*_)?(version|model_type|dropout|loss|ttt|grad)(_.*)?"
)
_COMPUTATIONAL = re.compile("act|att|conv|expert|gate|head|layer|mask|mlp|norm|proj|quant|rope")


def kind_of(checkpoint: Checkpoint) -> Kind | None:
    """Returns None if it is no head that dcut knows."""
    config = checkpoint.config
    if declared := config.get("speculators_model_type"):
        return _SPECULATORS.get(declared)
    named = str(config.get("architectures")).lower()
    if "dspark" in named:
        return "DSpark"
    if "dflash" in named or "dflash_config" in config:
        return "DFlash"
    return "EAGLE-3" if "eagle3" in named or "draft_vocab_size" in config else None


@dataclass(frozen=True)
class HeadConfig:
    checkpoint: Checkpoint
    target: Checkpoint
    kind: Kind

    @property
    def feature(self) -> str:
        """The name of the target feature that this head reads."""
        return f"{self.kind.lower()}:{self.checkpoint.name}"

    @property
    def from_speculators(self) -> bool:
        return "speculators_model_type" in self.checkpoint.config

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        """The top level of the config, with its sections' keys in place of any of its own."""
        config = self.checkpoint.config
        parts = config, *(config.get(name) or {} for name in _SECTIONS)
        return {key: value for part in parts for key, value in part.items() if value is not None}

    def setting(self, name: str, default: Any = None) -> Any:
        return self.settings.get(name, default)

    @property
    def draft_vocabulary(self) -> int:
        size: int = self.setting("draft_vocab_size", self.target.config["vocab_size"])
        return size

    def check(self, layers: Collection[int], understood: Collection[str], strict: bool) -> None:
        """Raises unless it suits the target, whose `layers` it reads. Only configs are read."""
        if mismatch := self._mismatch(layers):
            raise self.made_for_another_target(mismatch)
        family = self.setting("model_type", "qwen3")
        if family not in ("llama", "qwen3") and (strict or self.kind == "EAGLE-3"):
            raise StartupError(
                f"The {self.kind} head {self.checkpoint.name} has layers of the type {family}. "
                "dcut runs heads whose layers are llama or qwen3."
            )
        if strict and (key := self._not_understood(understood)):
            raise StartupError(
                f"The config of {self.checkpoint.name} has {key}, which dcut does not understand "
                f"for {self.kind}. To ignore it, and risk poor drafts, add the option strict=off."
            )

    def made_for_another_target(self, reason: str) -> StartupError:
        return StartupError(
            f"The drafter {self.checkpoint.name} was not made for {self.target.name}: {reason}. "
            f"Choose the {self.kind} checkpoint that was trained for this model."
        )

    def _mismatch(self, layers: Collection[int]) -> str | None:
        target = self.target.config
        depth, vocabulary = target["num_hidden_layers"], target["vocab_size"]
        width = "target_hidden_size" if self.setting("target_hidden_size") else "hidden_size"
        pairs = [(width, "hidden_size"), ("target_num_hidden_layers", "num_hidden_layers")]
        if self.setting("num_target_layers") != len(layers):  # some count the layers that they read
            pairs.append(("num_target_layers", "num_hidden_layers"))
        # A DSpark head may add its mask token to the vocabulary that it reads.
        if self.setting("mask_token_id", 0) < vocabulary or self.draft_vocabulary > vocabulary:
            pairs.insert(1, ("vocab_size", "vocab_size"))
        for ours, theirs in pairs:
            if self.setting(ours, target[theirs]) != target[theirs]:
                return f"its {ours} is {self.setting(ours)}, and the target has {target[theirs]}"
        if not all(-1 <= layer < depth for layer in layers):
            return f"it reads the layers {list(layers)}, and the target has {depth}"
        return None

    def _not_understood(self, understood: Collection[str]) -> str | None:
        """An unknown switch or number may change the computation. Unknown text is taken for a note,
        unless its key names a part of the network."""
        rope = rope_of(self.settings)
        if rope["rope_type"] not in STATIC_ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
            return f"the RoPE {rope}"
        for key, value in self.settings.items():
            if key in _UNDERSTOOD or key in understood or _DESCRIPTIVE.fullmatch(key):
                continue
            note = isinstance(value, str | dict) and not _COMPUTATIONAL.search(key)
            if value != _ONLY[key] if key in _ONLY else value and not note:
                return f"{key} = {value!r}"
        return None
