"""Model drafters in their graphs, against the CPU's drafters, which other tests hold to oracles."""

import asyncio
from unittest import mock

import pytest

from controller.protocol.drafter import DraftCall, DraftRequest
from controller.protocol.requests import Request, Sampling
from tests.support import tiny
from tests.support.decoding import assert_same_drafts, reply_of
from tests.support.drafters import SMALL, TEXTS, call, noted_waits, on_both_devices
from tests.support.engine import Engine
from workers import startup
from workers.options import RuntimeOptions
from workers.runtime.cache import PagedCache
from workers.selftest.random_heads import dflash as random_dflash
from workers.services import LocalDrafter

pytestmark = pytest.mark.gpu

SINKS = {"attention_sink_bias": True, "use_swa": True, "swa_window_size": 9}
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 3}


@pytest.fixture(autouse=True)
def small_graphs(monkeypatch):
    """So small that three requests, or one's features, take several passes."""
    monkeypatch.setattr("workers.drafters.dflash.graphs._GRAPH_BLOCKS", 2)
    monkeypatch.setattr("workers.drafters.dflash.graphs._GRAPH_FEATURES", 16)
    monkeypatch.setattr("workers.drafters.dflash.graphs.graph_sizes", lambda top: (top // 2, top))
    monkeypatch.setattr("workers.drafters.small_model.graphs.graph_sizes", lambda _: (2, 24))
    monkeypatch.setattr("workers.verifiers.native.gpu_runner.graph_sizes", lambda _: (16, 128))


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", num_hidden_layers=1)


@pytest.fixture
def waits(monkeypatch):
    return noted_waits(monkeypatch)


@pytest.mark.parametrize(("settings", "draws"), [(SINKS, False), (DFLASH2, False), ({}, True)])
def test_dflash_drafts_what_a_cpu_drafts_with_one_wait(model, tmp_path, waits, settings, draws):
    drafter = random_dflash(model, tmp_path, **settings) + ":extra_nodes=3"
    ours, on_cpu = on_both_devices(drafter, model)
    waits.clear()
    drafts = reply_of(ours, asked := call(ours, TEXTS, draws=draws)).drafts
    assert len(waits) == 1
    assert_same_drafts(drafts, reply_of(on_cpu, asked).drafts)


@pytest.mark.parametrize("draws", [False, True])
def test_a_small_model_drafts_what_a_cpu_drafts_with_one_wait(model, waits, draws):
    (ours, on_cpu), texts = on_both_devices(model, model), TEXTS
    for accepted in 1, 0:
        waits.clear()
        drafts = reply_of(ours, asked := call(ours, texts, draws=draws)).drafts
        assert len(waits) == 1
        assert_same_drafts(drafts, reply_of(on_cpu, asked).drafts)
        for n in texts:
            held = [host.drafter.cache.held[str(n)][0] for host in (ours, on_cpu)]
            assert held[0].unchecked == held[1].unchecked
        firsts = drafts.forest.token[drafts.forest.bounds(3)[:-1]].tolist()
        texts = {n: (*text, *[firsts[n]] * accepted, 7) for n, text in texts.items()}


def test_a_small_model_drafts_fewer_levels_once_deep_ones_miss_the_cutoff(model):
    host, depths = startup.load_drafter(model, model, RuntimeOptions(**SMALL)), []
    for cutoff in 0.999, 0.999, 0.999, 0.0:
        request = DraftRequest("r", 0, TEXTS[1], Sampling(), 6, cutoff)
        depths.append(reply_of(host, DraftCall((), (request,))).drafts.forest.depth.max())
    assert depths[0] > depths[1] > depths[2]
    assert depths[3] == 6


def test_two_cohorts_in_flight_get_the_drafts_that_each_would_get_alone(model, tmp_path):
    ours, on_cpu = on_both_devices(random_dflash(model, tmp_path) + ":extra_nodes=2", model)
    calls = [call(ours, {n: TEXTS[n]})._replace(overlapped=True) for n in (0, 2)]

    async def together():
        replies = list(map(LocalDrafter(ours).propose, calls))
        assert not any(reply.done() for reply in replies)
        return await asyncio.gather(*replies)

    for reply, asked in zip(asyncio.run(together()), calls, strict=True):
        assert_same_drafts(reply.drafts, reply_of(on_cpu, asked).drafts)


@pytest.mark.parametrize("kind", ["dflash", "small model"])
def test_a_step_waits_once_for_its_draft_and_once_for_its_verdict(model, tmp_path, waits, kind):
    """And the features of a drafter beside the verifier are never read back."""
    drafter = random_dflash(model, tmp_path) if kind == "dflash" else model
    engine = Engine(model, drafter, "fixed", draft_length=2, **SMALL)
    request = Request("r", TEXTS[2], len(TEXTS[2]) + 7)
    waits.clear()
    with mock.patch.object(PagedCache, "read", side_effect=AssertionError):
        assert engine.run([request]) == [tiny.greedy(model, request.tokens, 7)]
    steps = [batch for batch in engine.verifiers[0].calls if batch.decode or batch.prefill]
    drafted = sum(len(batch.drafts) > 0 for batch in steps)
    assert drafted >= 2
    assert len(waits) == len(steps) + drafted + 1  # and the health check at the start


def test_features_in_place_give_the_drafts_that_copies_give(model, tmp_path):
    def drafted(remote):
        engine = Engine(model, random_dflash(model, tmp_path), "fixed", remote=remote, **SMALL)
        engine.run([Request(str(n), TEXTS[n], len(TEXTS[n]) + 4) for n in (1, 2)])
        return [batch.drafts.token.tolist() for batch in engine.verifiers[0].calls if batch.drafts]

    assert drafted(remote=False) == drafted(remote=True) != []
