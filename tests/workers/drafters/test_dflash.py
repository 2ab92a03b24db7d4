import json
from pathlib import Path
from unittest import mock

import dflash.model
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from controller.protocol.drafter import DraftCall, DraftRequest
from controller.protocol.features import FeatureQuery, Features
from controller.protocol.forest import Forest
from controller.protocol.requests import Request, Sampling
from controller.protocol.verifier import Batch
from tests.support import blocks, tiny
from tests.support.decoding import reply_of
from tests.support.engine import Engine
from workers import startup
from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.protocol import Prompt
from workers.drafters.registry import resolve_drafter
from workers.errors import StartupError
from workers.options import RuntimeOptions

OPTIONS = RuntimeOptions(threads=1, kv_cache_memory_bytes=1 << 20)
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 12,
}
SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 0.7, "final_logit_softcapping": 3.0}


@pytest.mark.parametrize(
    ("own", "overrides"),
    [
        ({"target_layer_ids": [0, 1, 2]}, {}),
        ({}, {"num_hidden_layers": 1, "block_size": 5}),
        ({"target_layer_ids": [1]} | SCALED, SLIDING),
        ({"target_layer_ids": [0, 1]} | blocks.DFLASH2, {}),
        (
            {"target_layer_ids": [1], "block_size": 8} | blocks.DFLASH2,
            SLIDING | {"is_causal": False},
        ),
    ],
    ids=["dflash", "one layer", "sliding", "dflash2", "dflash2 sliding both ways"],
)
def test_drafts_match_the_reference_in_a_ragged_batch_with_rejections(
    target, tmp_path, own, overrides
):
    reference = blocks.make(target, own, **overrides)
    folder = blocks.save(reference, tmp_path)
    verifier = startup.load_verifier(target, OPTIONS, [folder])
    host = startup.load_drafter(f"{folder}:extra_nodes=0", target, OPTIONS)
    texts = {"a": tiny.prompt(0, 45), "b": tiny.prompt(1, 3), "c": tiny.prompt(2, 20)}
    admit = tuple(Request(name, text, 500) for name, text in texts.items())
    verdict = verifier.step(Batch(admit=admit, prefill=dict.fromkeys(texts, 99)))

    for step in range(4):
        texts = {name: text + verdict.emitted[name] for name, text in texts.items()}
        unread = {n: range(host.drafter.features_known(n), len(t) - 1) for n, t in texts.items()}
        features = verifier.features(FeatureQuery(host.info.features, unread))
        asked = tuple(DraftRequest(n, 0, t, Sampling(), 15, 0) for n, t in texts.items())
        forest = reply_of(host, DraftCall((), asked, features)).drafts.forest
        prompts = [Prompt(name, np.array(text), Sampling(), 15, 0) for name, text in texts.items()]
        passes = host.drafter.passes
        _, drafted = passes.network(*passes.pack(host.drafter.blocks(prompts)))
        for tree, (text, logits) in enumerate(zip(texts.values(), drafted, strict=True)):
            hidden, wanted = blocks.draft(reference, target, text)
            torch.testing.assert_close(logits, wanted[0], atol=2e-4, rtol=1e-4)
            tokens = wanted.argmax(-1)
            if "selector_rank" in own:
                head = tiny.reference(target).lm_head
                tokens = reference.propose(hidden, torch.tensor(text[-1:]), head, 0.0)[0]
            assert forest.token[forest.tree == tree].tolist() == tokens[0].tolist()

        # Each request has another number of tokens accepted, and then some rejected.
        right = [
            tiny.greedy(target, t, 9)[: (3 * i + step) % 7] for i, t in enumerate(texts.values())
        ]
        drafts = Forest.of_chains([(*tokens, 5, 5, 5) for tokens in right])
        verdict = verifier.step(Batch(decode=tuple(texts), drafts=drafts))
        assert [len(tokens) - 1 for tokens in verdict.emitted.values()] == list(map(len, right))


def with_sinks(module, query, key, value, mask, scaling, **_):
    """gpt-oss's attention, in place of the reference's."""
    hidden = None if mask is None else torch.where(mask, 0.0, -torch.inf)
    return gpt_oss.eager_attention_forward(module, query, key, 0.5 * value, hidden, scaling)


@pytest.mark.parametrize("causal", [False, True])
def test_use_swa_causal_and_sinks_are_honoured(target, tmp_path, causal):
    """The reference has none of these keys, and is given the same attention by other means."""
    windows = SLIDING | {"layer_types": ["sliding_attention"] * 2, "is_causal": causal}
    reference, text = blocks.make(target, {"target_layer_ids": [1]}, **windows), tiny.prompt(0, 45)
    for layer in reference.layers:
        attention = layer.self_attn
        attention.attention_sink_bias = torch.nn.Parameter(2 + torch.randn(4))
        attention.sinks = attention.attention_sink_bias.data
    folder = blocks.save(reference, tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in windows}
    config["dflash_config"] |= {
        "use_swa": True, "swa_window_size": 12, "causal": causal, "attention_sink_bias": True,
        "attention_value_scale": 0.5,
    }  # fmt: skip
    file.write_text(json.dumps(config))
    with mock.patch.object(dflash.model, "ALL_ATTENTION_FUNCTIONS", {"sdpa": with_sinks}):
        _, wanted = blocks.draft(reference, target, text)

    drafter = startup.load_drafter(folder, target, OPTIONS).drafter
    with torch.no_grad():
        rows = reference.hidden_norm(reference.fc(blocks.features(reference, target, text[:-1])))[0]
    features = Features.of(0, dict.fromkeys(drafter.features, rows.numpy()))
    drafter.absorb(prompts := [Prompt("r", np.array(text), Sampling(), 15, 0, features)])
    _, drafted = drafter.passes.network(*drafter.passes.pack(drafter.blocks(prompts)))
    torch.testing.assert_close(drafted, wanted, atol=2e-4, rtol=1e-4)


def fitted_requests():
    prompts = [*blocks.FITTED_PROMPTS, tiny.prompt(7, 10), tiny.prompt(8, 70)]
    return [Request(f"r{i}", p, len(p) + blocks.FITTED_TOKENS) for i, p in enumerate(prompts)]


@pytest.mark.parametrize("policy", ["adaptive", "paper"])
def test_long_blocks_are_accepted_and_poor_ones_are_cut(target, fitted_dflash, policy):
    engine, requests = Engine(target, fitted_dflash, policy), fitted_requests()
    lengths = []
    replies = engine.run(requests, lambda replies: lengths.append(len(replies["r0"])))
    assert replies == [tiny.greedy(target, r.tokens, blocks.FITTED_TOKENS) for r in requests]
    assert np.diff(lengths).max() >= 8
    counters = engine.status.counters
    assert 60 < counters.accepted < counters.verified < 0.7 * counters.drafted
    pool = engine.drafters[0].host.drafter.cache.pool
    assert pool.free_pages == pool.pages


def test_runner_ups_widen_the_block(target, fitted_dflash):
    def drafted(options):
        engine = Engine(target, fitted_dflash + options)
        engine.run(fitted_requests()[:3])
        forests = [batch.drafts for batch in engine.verifiers[0].calls]
        return any(len(set(forest.siblings())) < len(forest) for forest in forests)

    assert drafted("")
    assert not drafted(":extra_nodes=0")


def test_only_the_targets_embedding_and_head_are_read(target, fitted_dflash, tmp_path):
    weights = load_file(Path(target, "model.safetensors"))
    ends = {name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(ends, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes(Path(target, "config.json").read_bytes())
    assert startup.load_drafter(fitted_dflash, str(tmp_path), OPTIONS).info.draft_length == 15


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_size": 64}, "its hidden_size is 64, and the target has 72"),
        ({"vocab_size": 999}, "its vocab_size is 999"),
        ({"num_target_layers": 36}, "its num_target_layers is 36, and the target has 3"),
        ({"dflash_config": {"target_layer_ids": [1, 9]}}, r"reads the layers \[1, 9\]"),
        ({"dflash_config": {"target_layer_ids": [1]}}, "mask_token_id"),
    ],
)
def test_a_checkpoint_for_another_target_is_refused(target, fitted_dflash, tmp_path, change, named):
    config = json.loads(Path(fitted_dflash, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(StartupError, match=named):
        resolve_drafter(str(tmp_path), Checkpoint.find(target))
