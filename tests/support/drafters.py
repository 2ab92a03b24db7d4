"""Calls to a model drafter on the GPU path, and on the CPU path as its reference."""

from dataclasses import replace

import numpy as np

from controller.protocol.drafter import DraftCall, DraftRequest
from controller.protocol.features import Features
from controller.protocol.requests import Sampling
from tests.support import tiny
from workers import startup
from workers.options import RuntimeOptions
from workers.runtime.events import Event

SMALL = {"kv_cache_memory_bytes": 1 << 20, "max_num_batched_tokens": 96, "emulate_gpu": True}
# With a top-k, the tokens beyond a GPU's shortlist have no chance on a CPU either.
SAMPLINGS = Sampling(0.7, top_k=20, seed=3), Sampling(1.2, 0.9, 8, seed=4), Sampling(1, top_k=5)
FEATURES = np.random.default_rng(0).normal(size=(64, 72)).astype(np.float32)
TEXTS = {n: tiny.prompt(n, length) for n, length in enumerate((19, 3, 11))}


def noted_waits(monkeypatch):
    """The events that the host has waited for."""
    events = []

    def noting(method):
        def noted(event, *args):
            events.extend([event] * (event not in events))
            return method(event, *args)

        return noted

    for name in "wait", "seconds_since":
        monkeypatch.setattr(Event, name, noting(getattr(Event, name)))
    return events


def on_both_devices(drafter, model):
    options = RuntimeOptions(threads=1, **SMALL)
    return [
        startup.load_drafter(drafter, model, replace(options, on_cpu=on)) for on in (False, True)
    ]


def call(host, texts, depths=(3, 1, 2), draws=False):
    """`texts` are by number. Their features are in one table, as a verifier gives them."""
    tables = dict.fromkeys(host.info.features, FEATURES)
    requests = [
        DraftRequest(str(n), 0, text, SAMPLINGS[n], depths[n], 0.0, draws=draws)
        for n, text in texts.items()
    ]
    rows = {n: range(20 * n, 20 * n + len(text) - 1) for n, text in texts.items()}
    return DraftCall((), tuple(requests), {str(n): Features(0, rows[n], tables) for n in texts})
