"""EAGLE-3, MTP and DSpark in their graphs, against the CPU's, which other tests hold to oracles."""

from unittest import mock

import pytest

from controller.protocol.requests import Request
from tests.support import tiny
from tests.support.decoding import assert_same_drafts, reply_of
from tests.support.drafters import SMALL, TEXTS, call, noted_waits, on_both_devices
from tests.support.engine import Engine
from workers.runtime.cache import PagedCache
from workers.selftest import random_heads

pytestmark = pytest.mark.gpu

KINDS = {
    "EAGLE-3": lambda model, folder: (
        random_heads.eagle3(model, folder) + ":width=2,depth=3",
        model,
    ),
    "MTP": lambda model, folder: ("mtp:width=2,depth=3", random_heads.with_mtp(model, folder)),
    "DSpark": lambda model, folder: (random_heads.dspark(model, folder) + ":width=2", model),
}


@pytest.fixture(autouse=True)
def small_graphs(monkeypatch):
    """So small that three requests take several passes."""
    monkeypatch.setattr("workers.drafters.eagle.graphs._GRAPH_TREES", 2)
    monkeypatch.setattr("workers.drafters.eagle.graphs.GRAPH_ROWS", 20)
    monkeypatch.setattr("workers.drafters.dflash.graphs._GRAPH_BLOCKS", 2)
    monkeypatch.setattr("workers.drafters.dflash.graphs._GRAPH_FEATURES", 32)
    for graphs in "eagle", "dflash":
        monkeypatch.setattr(f"workers.drafters.{graphs}.graphs.graph_sizes", lambda top: (top,))
    monkeypatch.setattr("workers.verifiers.native.gpu_runner.graph_sizes", lambda _: (16, 128))


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", num_hidden_layers=1)


@pytest.mark.parametrize(("kind", "draws"), [*((kind, False) for kind in KINDS), ("EAGLE-3", True)])
def test_a_head_drafts_what_a_cpu_drafts_with_one_wait(model, tmp_path, monkeypatch, kind, draws):
    ours, on_cpu = on_both_devices(*KINDS[kind](model, tmp_path))
    waits = noted_waits(monkeypatch)
    drafts = reply_of(ours, asked := call(ours, TEXTS, draws=draws)).drafts
    assert len(waits) == 1
    assert_same_drafts(drafts, reply_of(on_cpu, asked).drafts)


def test_eagle3_drafts_fewer_levels_once_deep_ones_miss_the_cutoff(model, tmp_path):
    host, _ = on_both_devices(random_heads.eagle3(model, tmp_path) + ":width=1,depth=6", model)
    graphs, levels = host.drafter._trees, []
    for length in 3, 4, 5:
        asked = call(host, {1: tiny.prompt(1, length)}, depths=(6, 6))
        asked = asked._replace(requests=(asked.requests[0]._replace(cutoff=0.9999),))
        with mock.patch.object(graphs, "_next", wraps=graphs._next) as replays:
            reply_of(host, asked)
        levels.append(replays.call_count)
    assert levels[0] > levels[-1]


def test_eagle3_beside_the_verifier_reads_no_features_back(model, tmp_path):
    engine = Engine(model, KINDS["EAGLE-3"](model, tmp_path)[0], "fixed", draft_length=2, **SMALL)
    request = Request("r", TEXTS[2], len(TEXTS[2]) + 4)
    with mock.patch.object(PagedCache, "read", side_effect=AssertionError):
        assert engine.run([request]) == [tiny.greedy(model, request.tokens, 4)]
    assert engine.status.counters.verified >= 3
