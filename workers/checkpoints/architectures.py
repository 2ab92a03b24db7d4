"""The architectures that the native runtime computes correctly. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workers.checkpoints.checkpoint import Checkpoint
from workers.errors import StartupError


@dataclass(frozen=True)
class Architecture:
    """The transformers classes of the blocks that dcut replaces, and how this architecture's
    attention differs from Llama's."""

    model_type: str
    model: str
    attention: str | None = None
    mlp: str | None = None
    norm: str | None = None
    experts: str | None = None
    qk_norm: bool = False  # an RMS norm on each query and key head, before RoPE
    sliding_window: bool = False  # each attention block has a `sliding_window`, which may be None

    @property
    def module(self) -> str:
        return f"transformers.models.{self.model_type}.modeling_{self.model_type}"


LLAMA = Architecture("llama", "LlamaForCausalLM", "LlamaAttention", "LlamaMLP", "LlamaRMSNorm")
QWEN2 = Architecture(
    "qwen2", "Qwen2ForCausalLM", "Qwen2Attention", "Qwen2MLP", "Qwen2RMSNorm", sliding_window=True
)
QWEN3 = Architecture(
    "qwen3", "Qwen3ForCausalLM", "Qwen3Attention", "Qwen3MLP", "Qwen3RMSNorm",
    qk_norm=True, sliding_window=True,
)  # fmt: skip
QWEN3_MOE = Architecture(
    "qwen3_moe", "Qwen3MoeForCausalLM", "Qwen3MoeAttention", "Qwen3MoeMLP", "Qwen3MoeRMSNorm",
    experts="Qwen3MoeExperts", qk_norm=True, sliding_window=True,
)  # fmt: skip

# Only tested architectures are listed, because an unsupported one fails silently: soft-capped
# scores, attention sinks and recurrent layers would all run, but produce wrong tokens.
ARCHITECTURES = {each.model_type: each for each in (LLAMA, QWEN2, QWEN3, QWEN3_MOE)}

# Other RoPE types change their frequencies with the longest position in the forward pass, so one
# request's length would change the replies of the other requests in its batch.
STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}


def check_supported(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    model_type = config.get("model_type", "unknown")
    supported = {name: each.model for name, each in ARCHITECTURES.items()}
    architecture = (config.get("architectures") or [supported.get(model_type, model_type)])[0]
    if architecture != supported.get(model_type):
        raise StartupError(
            f"{checkpoint.name} has the architecture {architecture}, which dcut does not support. "
            f"It supports {', '.join(supported.values())}."
        )
    if feature := _unsupported_feature(checkpoint):
        raise StartupError(
            f"{checkpoint.name} ({architecture}) uses {feature}, which dcut does not support. "
            "Use a checkpoint without it."
        )


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_type": rope.get("type", "default"), **rope}


def _unsupported_feature(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    if (rope_type := rope_of(config)["rope_type"]) not in STATIC_ROPE_TYPES:
        return f"'{rope_type}' RoPE scaling"
    if quantization := config.get("quantization_config"):
        return f"{quantization.get('quant_method', 'weight')} quantisation"
    if config.get("dual_chunk_attention_config"):
        return "dual chunk attention"
    if config.get("is_causal") is False:
        return "bidirectional attention"
    if "AutoModelForCausalLM" in config.get("auto_map", {}):
        return "model code of its own (auto_map)"
    return None
