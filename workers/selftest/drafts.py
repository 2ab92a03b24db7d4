"""Checks drafters: a head's graphs against its CPU path, and a real drafter's acceptance."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.torch import save_file
from transformers import Qwen3ForCausalLM

from controller.protocol.drafter import DraftCall, DraftRequest, Origin
from controller.protocol.drafts import Drafts
from controller.protocol.features import FeatureQuery, Features
from controller.protocol.requests import Request, Sampling
from controller.protocol.verifier import Batch
from workers import startup
from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.host import DrafterHost
from workers.options import RuntimeOptions
from workers.selftest import random_heads, synthetic
from workers.verifiers.protocol import Verifier

_REPLY_TOKENS, _PROMPTS = 48, 4
_DEPTH = 3


class Acceptance(NamedTuple):
    tokens_per_step: float
    draft_seconds: float  # the median call, for one request


def heads_against_the_cpu(options: RuntimeOptions) -> Iterator[tuple[str, float]]:
    """Yields each kind of head, with the largest error in a node's confidence on the GPU path."""
    options = replace(options, dtype="float32", kv_cache_memory_bytes=1 << 20, emulate_gpu=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), synthetic.config_of(synthetic.TINY)
        config.save_pretrained(target := str(folder / "target"))
        weights = Qwen3ForCausalLM(config).state_dict()
        save_file(weights, folder / "target/model.safetensors")
        tree = f":width=2,depth={_DEPTH}"
        for kind, drafter, model in (
            ("EAGLE-3", random_heads.eagle3(target, folder / "eagle3") + tree, target),
            ("MTP", "mtp" + tree, random_heads.with_mtp(target, folder / "mtp")),
            ("DSpark", random_heads.dspark(target, folder / "dspark") + ":width=2", target),
        ):
            ours, wanted = (
                _draft(startup.load_drafter(drafter, model, replace(options, on_cpu=on_cpu)))
                for on_cpu in (False, True)
            )
            same = np.array_equal(ours.forest.token, wanted.forest.token)
            yield kind, float(np.abs(ours.confidence - wanted.confidence).max()) if same else np.inf


def _draft(host: DrafterHost) -> Drafts:
    random, length = np.random.default_rng(0), 40
    text = tuple(random.integers(synthetic.TINY.vocabulary, size=length).tolist())
    table = random.normal(size=(length - 1, synthetic.TINY.hidden)).astype(np.float32)
    features = {"r": Features.of(0, dict.fromkeys(host.info.features, table))}
    call = DraftCall((), (DraftRequest("r", 0, text, Sampling(), _DEPTH, 0.0),), features)
    return host.submit([("", call)]).replies()[0].drafts


def acceptance(verifier: Verifier, host: DrafterHost, target: Checkpoint) -> Acceptance:
    """Continues a few openings greedily, and verifies whole trees."""
    openings = files("workers.verifiers").joinpath("seed_openings.txt").read_text("utf-8")
    steps, seconds = 0, []
    for opening in openings.splitlines()[:_PROMPTS]:
        prompt = tuple(target.tokenizer.encode(opening).ids)
        request, origin = Request("r", prompt, len(prompt) + _REPLY_TOKENS), Origin("", len(prompt))
        text = (
            prompt + verifier.step(Batch(admit=(request,), prefill={"r": len(prompt)})).emitted["r"]
        )
        while len(text) < request.max_length:
            unread = {"r": range(host.drafter.features_known("r"), len(text) - 1)}
            features = verifier.features(FeatureQuery(host.info.features, unread))
            depth = min(host.info.draft_length, request.max_length - len(text))
            asked = DraftRequest("r", 0, text, Sampling(), depth, 0.0, origin=origin)
            started = time.perf_counter()
            [reply] = host.submit([("", DraftCall((), (asked,), features))]).replies()
            seconds.append(time.perf_counter() - started)
            text += verifier.step(Batch(decode=("r",), drafts=reply.drafts.forest)).emitted["r"]
            steps += 1
        host.forget("")
    return Acceptance(_PROMPTS * (_REPLY_TOKENS - 1) / steps, float(np.median(seconds)))
