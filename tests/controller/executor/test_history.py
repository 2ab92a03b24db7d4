"""Drafters that learn, from the executor's steps and through the API."""

import asyncio
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from cluster.rpc.channel import Listener
from cluster.rpc.clients import RemoteDrafter
from controller.protocol.drafter import DraftCall, DraftRequest, Origin
from controller.protocol.observations import TOP_TOKENS, Seed
from controller.protocol.requests import Request, Sampling
from tests.support import tiny
from tests.support.engine import Engine, cost_table
from tests.support.http import serve
from workers import startup
from workers.options import RuntimeOptions
from workers.services import DrafterService

GENEROUS = cost_table(lambda tokens: 1.0 + 1e-4 * tokens)


def drafts_of(engine, request):
    engine.verifiers[0].calls.clear()
    engine.run([request])
    return [batch.drafts.token.tolist() for batch in engine.verifiers[0].calls if batch.decode]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("drafter", ["recycling", "suffix"])
def test_history_saves_steps_and_changes_no_reply(target, drafter, remote):
    samplings = Sampling(), Sampling(0.7, seed=1), Sampling(0.7, seed=2)
    requests = [Request(str(n), tiny.prompt(n, 9), 80, s) for n, s in enumerate(samplings)]
    plain, speeds = Engine(target, policy="off").run(requests), []
    engine = Engine(target, drafter, remote=remote, table=GENEROUS)
    for _ in range(2):
        assert engine.run(requests) == plain
        assert not any(replica.requests for replica in engine.status.replicas)
        speeds.append(engine.status.counters.tokens_per_step)
    assert speeds[1] > 1.1 * speeds[0]


@pytest.mark.parametrize("drafter", ["recycling", "suffix"])
def test_what_one_salt_has_served_changes_no_draft_of_another(target, drafter):
    ours = Request("r", tiny.prompt(0, 9), 80, cache_salt="ours")
    cold, engine = (
        drafts_of(Engine(target, drafter, "fixed"), ours),
        Engine(target, drafter, "fixed"),
    )
    engine.run([replace(ours, cache_salt="theirs"), replace(ours, id="unsalted", cache_salt="")])
    assert drafts_of(engine, ours) == cold
    assert drafts_of(engine, ours) != cold


@pytest.mark.parametrize("policy", ["fixed", "adaptive"])
@pytest.mark.parametrize("drafter", ["recycling", "suffix"])
def test_what_one_salt_has_served_changes_no_usage_of_another(target, drafter, policy):
    """Rows are free here, so what `adaptive` has learnt from all requests cuts no node."""

    def usage(client, salt):
        reply = client.chat(
            "A secret", temperature=0, max_tokens=60, extra_body={"cache_salt": salt}
        )
        return reply.usage

    free = cost_table(lambda tokens: 1.0 + 0 * tokens)
    with serve(Engine(target, drafter, policy, table=free), target) as client:
        usage(client, "the controller's first steps")
        cold, warm = usage(client, "theirs"), usage(client, "theirs")
        assert usage(client, "ours") == cold
    accepted = [own.completion_tokens_details.accepted_prediction_tokens for own in (cold, warm)]
    assert accepted[1] > accepted[0] + 10


def test_it_learns_from_steps_that_it_does_not_draft_for(target):
    """Every row is expensive, so the controller soon stops asking for drafts."""
    request = Request("r", tiny.prompt(0, 9), 200)
    engine = Engine(target, "recycling", table=cost_table(lambda tokens: 1e-5 * tokens))
    [reply], calls = engine.run([request]), engine.drafters[0].calls
    assert sum(bool(call.requests) for call in calls) < 100
    observed = [own for call in calls for step in call.observations for own in step.requests]
    assert tuple(token for own in observed for token in own.emitted) == reply[1:]
    assert [own.anchor for own in observed[1:]] == [own.emitted[-1] for own in observed[:-1]]


def test_a_remote_drafter_is_sent_the_seed(target):
    rows = np.zeros((1, 2 * TOP_TOKENS), np.float32)
    rows[0, ::TOP_TOKENS] = 7, 1
    call = DraftCall(requests=(DraftRequest("r", 0, (1, 2), Sampling(), 1, 0.0, origin=Origin()),))

    async def first_draft():
        service = DrafterService(startup.load_drafter("recycling", target, RuntimeOptions()))
        listener = Listener({"hold_session": service.hold_session, "propose": service.propose})
        address, seed = await listener.start("127.0.0.1"), Seed(np.array([[1, 2]]), rows)
        with closing(RemoteDrafter(address, 60, asyncio.get_running_loop(), seed)) as drafter:
            return await drafter.propose(call)

    assert asyncio.run(first_draft()).drafts.forest.token.tolist() == [7]


def test_a_request_without_speculation_leaves_no_history(target):
    engine = Engine(target, "suffix")
    engine.run([Request("r", tiny.prompt(0, 9), 40, speculate=False)])
    assert engine.drafters[0].host.drafter.history.size == 0


def test_cancelled_and_preempted_requests_are_released(target):
    requests = [Request(str(n), tiny.prompt(n, 60), 200) for n in range(4)]
    engine = Engine(target, "suffix", table=GENEROUS, kv_cache_memory_bytes=400_000)
    replies = engine.run(requests, lambda replies: ["0"] * (len(replies["0"]) > 20))
    assert replies[1:] == Engine(target, policy="off").run(requests[1:])
    assert engine.status.counters.preemptions
    assert not engine.drafters[0].host.drafter._requests


def test_a_prediction_is_drafted_and_changes_no_reply(target):
    def ask(client, **fields):
        reply = client.chat("Hello", temperature=0, max_tokens=60, **fields)
        accepted = reply.usage.completion_tokens_details.accepted_prediction_tokens
        return reply.choices[0].message.content, accepted

    # Only these tokens are allowed, so that the reply's text is tokenised as it was written.
    words = [i for w, i in tiny.tokenizer().get_vocab().items() if w.isdigit() and len(w) == 1]
    bias = {"logit_bias": dict.fromkeys(map(str, words), 30), "frequency_penalty": 2}
    with serve(Engine(target, "recycling:history_mib=0", "fixed"), target) as client:
        text, unaided = ask(client, **bias)
        parts = [{"type": "text", "text": part} for part in (text[:20], text[20:])]
        for content, helps in (text, True), (parts, True), ("Not it. " * 99_999, False):
            again, accepted = ask(
                client, prediction={"type": "content", "content": content}, **bias
            )
            assert (again, accepted > unaided + 20) == (text, helps)
        body = {"prompt": "Hello", "prediction": {"type": "guess", "content": "a"}}
        refused = client.http.post("/v1/completions", json=body)
    assert refused.status_code == 400
    assert "prediction.type" in refused.json()["error"]["message"]
