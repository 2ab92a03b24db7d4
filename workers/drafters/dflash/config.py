"""The settings of a DFlash or DSpark checkpoint, and the options of its drafter."""

from dataclasses import dataclass

from workers.drafters.heads.config import HeadConfig
from workers.errors import StartupError

_MAX_WIDTH = 16
_DFLASH = {
    "aux_hidden_state_layer_ids", "target_layer_ids", "block_size", "mask_token_id",
    "sample_from_anchor", "causal", "is_causal", "sliding_window_non_causal", "use_swa",
    "swa_window_size", "attention_sink_bias", "add_swa_attention_sink_bias",
    "attention_value_scale", "input_embedding_scale", "output_multiplier",
    "final_logit_softcapping", "conv_kernel_size", "conv_group_size",
}  # fmt: skip
UNDERSTOOD = {
    "DFlash": _DFLASH | {"selector_rank", "selector_top_k"},
    "DSpark": _DFLASH | {
        "markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov",
        "confidence_head_alpha",
    },
}  # fmt: skip


@dataclass(frozen=True)
class DFlashOptions:
    extra_nodes: int = 16  # runner-up nodes to propose, in addition to the block
    strict: bool = True  # refuse config keys and weights that dcut does not understand


@dataclass(frozen=True)
class DSparkOptions:
    width: int = 4  # the most nodes at each level
    strict: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.width <= _MAX_WIDTH:
            raise StartupError(f"A drafter's 'width' must be from 1 to {_MAX_WIDTH}.")


@dataclass(frozen=True)
class DFlashConfig(HeadConfig):
    options: DFlashOptions | DSparkOptions

    @property
    def block_size(self) -> int:
        """The rows of a block: the anchor, and then masks."""
        size: int = self.setting("block_size", 16)
        return size

    @property
    def first_row(self) -> int:
        """The row of a block that predicts the token after the anchor."""
        by_default = self.kind == "DSpark" and not self.from_speculators  # as vLLM reads them
        return 0 if self.setting("sample_from_anchor", by_default) else 1

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The target layers whose outputs it reads. If the config lists none, they are spread
        evenly from the second layer to the third last."""
        if inputs := self.setting("aux_hidden_state_layer_ids"):
            return tuple(layer - 1 for layer in inputs)
        if listed := self.setting("target_layer_ids"):
            return tuple(listed)
        count, depth = self.setting("num_hidden_layers"), self.target.config["num_hidden_layers"]
        if count == 1:
            return (depth // 2,)
        return tuple(round(1 + index * (depth - 4) / (count - 1)) for index in range(count))

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """Z Lab trains on transformers' `hidden_states`, whose last is after the final norm."""
        last = self.target.config["num_hidden_layers"] - 1
        normed = not self.from_speculators
        return tuple(layer + (normed and layer == last) for layer in self.target_layers)

    def attention(self, layer_types: list[str], layer: int) -> tuple[int, bool]:
        """Returns a layer's window, or 0, and whether its rows see only earlier rows."""
        listed = layer_types[layer] == "sliding_attention"
        forced = self.setting("use_swa") and "sliding_attention" not in layer_types
        window = self.setting("swa_window_size", self.setting("sliding_window", 0))
        enabled = self.setting("use_sliding_window", self.setting("model_type") == "llama")
        if not (forced or enabled or self.setting("swa_window_size")):
            window = 0  # as transformers reads Qwen3's config
        if forced and not window:
            raise StartupError(f"{self.checkpoint.name} has use_swa, and no swa_window_size.")
        by_default = listed and not self.setting("sliding_window_non_causal", self.from_speculators)
        causal = self.setting("is_causal", self.setting("causal", by_default))
        return window if listed or forced else 0, bool(causal)
