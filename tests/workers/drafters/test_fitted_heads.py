"""Heads that their references have fitted to a target. A wrong layer or position changes no reply,
and shows only as poor acceptance."""

from dataclasses import replace

import pytest
import torch

from controller.protocol.requests import Request, Sampling
from tests.support import heads, tiny
from tests.support.engine import Engine, cost_table

GENEROUS = cost_table(lambda tokens: 1.0 + 1e-5 * tokens)
REQUESTS = [
    Request(str(n), prompt, len(prompt) + heads.FITTED_TOKENS)
    for n, prompt in enumerate(heads.FITTED_PROMPTS)
]


@pytest.fixture(scope="module", params=["EAGLE-3", "DSpark", "MTP, Qwen", "MTP, DeepSeek"])
def fitted(request, tiny_model, tmp_path_factory):
    """The reference, the target and the drafter."""
    plain, folder = tiny_model("qwen3", num_hidden_layers=6), tmp_path_factory.mktemp("head")
    used = torch.tensor(heads.fitted_texts(plain)).unique()
    head = {
        "EAGLE-3": lambda: heads.Eagle3(plain, [1, 3, 4], vocabulary=used),
        "DSpark": lambda: heads.DSpark(plain, [1, 4]),
        "MTP, Qwen": lambda: heads.QwenMtp(plain, folder),
        "MTP, DeepSeek": lambda: heads.DeepSeekMtp(plain, folder),
    }[request.param]()
    return heads.fit(head, plain), head.target, head.save(folder)


def run(target, drafter, policy, requests=REQUESTS, **options):
    engine = Engine(target, drafter, policy, table=GENEROUS, draft_length=heads.DEPTH, **options)
    assert engine.run(requests) == Engine(target, policy="off").run(requests)
    assert not any(replica.requests for replica in engine.status.replicas)
    return engine.status.counters.tokens_per_step


def test_chains_are_accepted_as_the_references_are_and_trees_more(fitted, record_property):
    head, target, drafter = fitted
    wanted = heads.tokens_per_step(head, target)
    chains, trees = run(target, drafter, "fixed"), run(target, drafter, "adaptive")
    record_property("tokens_per_step", f"{wanted:.2f} {chains:.2f} {trees:.2f}")
    assert wanted > 1.8
    assert chains == pytest.approx(wanted, rel=0.01)
    assert trees > 1.05 * chains


def test_in_its_own_pool_and_merged_it_keeps_sampled_replies(fitted):
    _, target, drafter = fitted
    sampled = [replace(r, id=f"s{r.id}", sampling=Sampling(0.2, 0.9, 8, seed=1)) for r in REQUESTS]
    unknown = Request("long", tiny.prompt(9, 300), 340)
    requests = [*REQUESTS, *sampled, unknown]
    assert run(target, [drafter, "retrieval"], "adaptive", requests, remote=True) > 1.3


def test_a_prefix_hit_gives_the_drafts_of_a_cold_run(fitted):
    _, target, drafter = fitted
    engine, request = Engine(target, drafter, "fixed"), Request("r", tiny.prompt(0, 70), 90)

    def drafts():
        engine.verifiers[0].calls.clear()
        engine.run([request])
        return [batch.drafts.token.tolist() for batch in engine.verifiers[0].calls if batch.decode]

    cold = drafts()
    assert (drafts(), engine.cached["r"] >= 64, any(cold)) == (cold, True, True)


def test_it_drafts_as_well_after_a_failover(fitted):
    _, target, drafter = fitted
    engine = Engine(target, drafter, "fixed", replicas=2, draft_length=heads.DEPTH)

    def kill(replies):
        busy = [port for port in engine.verifiers if port.calls]
        if len(replies["0"]) > 10 and len(busy) == 1:
            busy[0].kill()

    assert engine.run(REQUESTS[:1], kill) == Engine(target, policy="off").run(REQUESTS[:1])
    steps = [sum(bool(batch.decode) for batch in port.calls) for port in engine.verifiers]
    assert min(steps) > 0
    assert heads.FITTED_TOKENS / sum(steps) > 0.85 * run(target, drafter, "fixed", REQUESTS[:1])
