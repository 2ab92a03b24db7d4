from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from controller.executor.drafting.merging import merge
from controller.executor.drafting.scoring import score
from controller.policy.calibration import Calibration
from controller.protocol.drafts import Drafts
from controller.protocol.forest import Forest
from controller.protocol.requests import Request, Sampling
from tests.support import blocks, tiny
from tests.support.engine import Engine, cost_table
from tests.support.forests import forests, spelled


@given(st.lists(forests(most_nodes=5), min_size=1, max_size=3))
def test_a_merge_has_each_path_once(drawn):
    parts = [forest for _, forest, _ in drawn if len(forest)]
    merged, places = merge(parts)
    paths = spelled(merged)
    assert sorted(paths) == sorted({path for part in parts for path in spelled(part)})
    assert [[paths[n] for n in nodes] for nodes in places] == list(map(spelled, parts))
    assert np.all(np.diff(merged.tree) >= 0)
    assert np.all(merged.parent < np.arange(len(merged)))


def claim(token, confidence=0.9):
    return Drafts(Forest.of_chains([[token]]), np.array([confidence]), np.zeros((1, 0)))


def test_calibration_learns_whom_to_trust_and_what_agreement_is_worth():
    calibration, random = Calibration(), np.random.default_rng(0)

    def scored(poor):
        drafts = {"good": claim(1), "poor": claim(poor)}
        return score(drafts, np.array([False]), np.zeros(1), calibration.weights)

    for _ in range(1500):
        agree = random.random() < 0.5
        candidates = scored(1 if agree else 2)
        assert candidates.chance.sum() <= 1 + 1e-9
        truth = random.choice([1, 2, 3], p=[0.95, 0, 0.05] if agree else [0.6, 0.1, 0.3])
        calibration.learn(candidates, *candidates.forest.judge([[truth]]))
    agreeing, differing = scored(1), scored(2)
    assert [*agreeing.chance, *differing.chance] == pytest.approx([0.95, 0.6, 0.1], abs=0.05)


@pytest.fixture
def named(near_target, fitted_dflash):
    return {"small": near_target, "dflash": fitted_dflash}


@pytest.fixture(scope="module")
def plain(target):
    """Requests, and their replies with no drafter."""
    prompts = [*blocks.FITTED_PROMPTS, tiny.prompt(5, 60)]
    samplings = [Sampling(), Sampling(0.3, 0.9, 8, seed=1)]
    requests = [Request(f"{p}{s}", p, len(p) + 70, s) for p in prompts for s in samplings]
    return requests, Engine(target, policy="off").run(requests)


@pytest.mark.parametrize("policy", ["adaptive", "paper", "fixed"])
@pytest.mark.parametrize(
    "drafters",
    ["lookup", "retrieval", "dflash", "small retrieval", "dflash suffix small lookup"],
)
def test_replies_equal_plain_decoding(target, named, plain, drafters, policy):
    requests, replies = plain
    generous = cost_table(lambda tokens: 1.0 + 1e-4 * tokens)
    engine = Engine(target, [named.get(n, n) for n in drafters.split()], policy, table=generous)
    assert engine.run(requests) == replies
    assert 0 < engine.status.counters.accepted < engine.status.counters.verified
    assert not any(replica.requests for replica in engine.status.replicas)


@pytest.mark.parametrize("drafter", ["retrieval", "dflash"])
def test_a_prefix_hit_gives_the_drafts_of_a_cold_run(target, named, drafter):
    engine = Engine(target, named.get(drafter, drafter), "fixed")
    request = Request("r", tiny.prompt(0, 50) * 3, 190)

    def run():
        engine.verifiers[0].calls.clear()
        reply = engine.run([request])
        drafts = [b.drafts.token.tolist() for b in engine.verifiers[0].calls if b.decode]
        return reply, drafts, engine.status.counters.accepted

    cold = run()
    assert (engine.cached, any(cold[1])) == ({"r": 0}, True)
    assert run() == cold
    assert engine.cached == {"r": 149}


def test_prefix_caching_can_be_switched_off(target):
    engine, request = Engine(target, prefix_caching=False), Request("r", tiny.prompt(0, 99), 100)
    assert engine.run([request]) == engine.run([request])
    assert engine.cached == {"r": 0}


def test_a_request_goes_to_the_verifier_that_has_its_prefix(target):
    engine = Engine(target, replicas=2)
    first = [Request(f"first{i}", tiny.prompt(i, 200), 205) for i in range(2)]
    again = [replace(r, id=f"again{i}", tokens=(*r.tokens, 7)) for i, r in enumerate(first)]
    engine.run(first, then=again[::-1])
    assert engine.cached == {"first0": 0, "first1": 0, "again0": 192, "again1": 192}
    assert [replica.served for replica in engine.status.of("verifier")] == [2, 2]
