"""A drafter that dcut cannot run rightly is refused, with the reason."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import blocks, heads, tiny
from workers import startup
from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.lookup import LookupSpec
from workers.drafters.registry import resolve_drafter
from workers.errors import StartupError
from workers.options import RuntimeOptions

OPTIONS = RuntimeOptions(threads=1, kv_cache_memory_bytes=1 << 20)
KINDS = ["EAGLE-3", "DSpark", "DFlash"]


@pytest.fixture(scope="module")
def folders(target, tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "EAGLE-3": heads.Eagle3(target, [0, 1, 2]).save(new("head")),
        "DSpark": heads.DSpark(target, [1]).save_in_the_original_layout(new("head")),
        "DFlash": blocks.save(blocks.make(target, {"target_layer_ids": [1]}), new("head")),
        "small": target,
    }


def with_config(source, folder, **changes):
    """No weights, so what is refused here is refused before any download."""
    config = json.loads(Path(source, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


def with_weights(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(change(load_file(file := folder / "model.safetensors")), file, {"format": "pt"})
    return str(folder)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"hidden_size": 64}, "hidden_size is 72, and the target has 64"),
        ({"vocab_size": 999}, "vocab_size is 384, and the target has 999"),
        ({"num_hidden_layers": 0}, "and the target has 0"),
    ],
)
def test_a_head_for_another_target(target, folders, tmp_path, kind, other, reason):
    with pytest.raises(StartupError, match=f"was not made for.*{reason}. Choose the {kind}"):
        resolve_drafter(folders[kind], Checkpoint.find(with_config(target, tmp_path, **other)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "unknown",
    [
        {"attn_logit_softcapping": 30.0},
        {"is_neox_style": False},
        {"eagle_config": {"use_aux_hidden_state": False}},
        {"quantization_config": {"quant_method": "fp8"}},
    ],
)
def test_a_key_that_is_not_understood(target, folders, tmp_path, kind, unknown):
    folder = with_config(folders[kind], tmp_path, **unknown)
    with pytest.raises(
        StartupError, match=r"has \w+ = .*which dcut does not understand.*strict=off"
    ):
        resolve_drafter(folder, Checkpoint.find(target))
    assert resolve_drafter(f"{folder}:strict=off", Checkpoint.find(target)).runs_model


@pytest.mark.parametrize("kind", KINDS)
def test_notes_and_switches_that_are_off_are_no_reason(target, folders, tmp_path, kind):
    harmless = {"trained_by": "us", "loss_decay_gamma": 4.0, "parallel_drafting": False}
    assert resolve_drafter(
        with_config(folders[kind], tmp_path, **harmless), Checkpoint.find(target)
    )


@pytest.mark.parametrize("kind", [*KINDS, "small"])
def test_a_weight_that_is_not_understood(target, folders, tmp_path, kind):
    folder = with_weights(folders[kind], tmp_path, lambda w: w | {"gate.weight": torch.ones(3)})
    with pytest.raises(StartupError, match=r"has the weight gate\.weight, which dcut does not"):
        startup.load_drafter(folder, target, OPTIONS)
    assert startup.load_drafter(f"{folder}:strict=off", target, OPTIONS).info.draft_length


def test_an_mtp_weight_that_is_not_understood(tiny_model, tmp_path):
    head = heads.DeepSeekMtp(tiny_model("qwen3"), tmp_path / "a")
    extra = {f"{head.prefix}self_attn.indexer.weight": torch.ones(3)}
    with pytest.raises(StartupError, match=r"self_attn\.indexer\.weight, which dcut does not"):
        startup.load_drafter("mtp", with_weights(head.target, tmp_path, extra.__or__), OPTIONS)


def test_a_target_without_prediction_layers(target, tmp_path):
    with pytest.raises(StartupError, match=r"needs multi-token prediction layers.*has none"):
        resolve_drafter("mtp", Checkpoint.find(target))
    stripped = with_config(
        target, Path(with_weights(target, tmp_path, dict)), mtp_num_hidden_layers=1
    )
    with pytest.raises(StartupError, match="has none"):
        startup.load_drafter("mtp", stripped, OPTIONS)
    index = {"weight_map": {"lm_head.weight": "model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match="has none"):
        resolve_drafter("mtp", Checkpoint.find(stripped))


def test_mtp_opens_only_the_files_with_its_weights(tiny_model, tmp_path):
    head = heads.DeepSeekMtp(tiny_model("qwen3"), tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    files = {n: "other" if "layers." in n and head.prefix not in n else "model" for n in names}
    index = {"weight_map": {name: f"{file}.safetensors" for name, file in files.items()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "other.safetensors").write_text("It would not load.")
    assert startup.load_drafter("mtp", head.target, OPTIONS).info.features == ("mtp",)


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["MedusaModel"], "model_type": "medusa"},
        {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},  # EAGLE-2 has no tokenizer
        {"speculators_model_type": "peagle", "draft_vocab_size": 9},
    ],
)
def test_an_unknown_kind_is_told_the_kinds(target, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"not a kind of drafter.*mtp.*EAGLE-3, DFlash, DSpark"):
        resolve_drafter(str(tmp_path), Checkpoint.find(target))


def test_ngram_means_lookup(target):
    assert isinstance(resolve_drafter("ngram", Checkpoint.find(target)), LookupSpec)


@pytest.mark.parametrize("drafter", ["retrieval", *KINDS])
def test_the_embedding_is_found_inside_a_multimodal_checkpoint(target, folders, tmp_path, drafter):
    def nest(weights):
        nested = {n.replace("model.", "model.language_model."): w for n, w in weights.items()}
        return {"model.visual.embed_tokens.weight": torch.zeros(tiny.VOCABULARY, 8), **nested}

    nested = with_weights(target, tmp_path, nest)
    assert startup.load_drafter(folders.get(drafter, drafter), nested, OPTIONS).info.features
