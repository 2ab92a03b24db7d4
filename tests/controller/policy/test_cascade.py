import asyncio
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from controller.executor.drafting.proposer import Proposer
from controller.executor.requests import RunningRequest
from controller.policy.cascade import AddedTokens, credit
from controller.protocol.candidates import Candidates, Proposal
from controller.protocol.drafter import DrafterInfo, DraftReply
from controller.protocol.drafts import Drafts
from controller.protocol.forest import Forest
from controller.protocol.orders import DraftParams, Plan
from controller.protocol.requests import Request, Sampling
from tests.support import tiny
from tests.support.engine import Engine, cost_table


def test_a_shared_path_counts_for_the_cheapest_unless_that_one_doubted_it():
    forest = Forest.of([0] * 5, [1, 2, 3, 4, 5], [-1, 0, 1, 2, 0])
    cheap = Proposal(np.array([0, 1, 2, 4]), np.array([0.6, 0.05, 0.9, 0.3]), None)
    model = Proposal(np.array([0, 1, 2, 3]), np.array([0.9, 0.9, 0.9, 0.9]), None)
    highest = np.array([0.9, 0.9, 0.9, 0.9, 0.3])
    candidates = Candidates(forest, highest, highest, {"cheap": cheap, "model": model})
    assert credit(candidates, ["cheap", "model"]).tolist() == [0, 1, 1, 1, 0]


def test_a_drafter_is_skipped_where_it_adds_less_than_it_costs_until_that_is_stale():
    stats = AddedTokens()
    assert stats.skip_from(1.0) == math.inf
    stats.learn(np.repeat([0.5, 2.5, 5.0], 10), np.repeat([3.0, 1.5, 0.2], 10))
    assert [stats.skip_from(price) for price in (0.1, 1.0, 2.0, 9.0)] == [math.inf, 4, 2, 2]
    stats.age(2000)
    assert stats.skip_from(1.0) == math.inf


def test_the_model_drafter_is_left_out_where_the_cheap_one_is_confident(target, near_target):
    requests = [Request(str(n), tiny.prompt(n, 9), 400, Sampling(1.0)) for n in range(4)]
    replies = Engine(target, policy="off").run(requests)
    for n in 0, 1:
        requests[n] = replace(requests[n], prediction=replies[n])
    table = cost_table(lambda tokens: 0.02 + 1e-5 * tokens)
    engine = Engine(target, ["recycling", near_target], table=table, draft_length=3)
    engine.drafters[1].seconds = 0.004
    assert engine.run(requests) == replies
    cheap, model = (
        [{request.id for request in call.requests} for call in port.calls]
        for port in engine.drafters
    )
    steps = [sum("0" in asked for asked in own) for own in (cheap, model)]
    assert steps[1] < 0.6 * steps[0]
    assert sum("3" in asked for asked in model) > 0.8 * sum("3" in asked for asked in cheap)


@pytest.mark.parametrize("change", ["plan", "cancel"])
def test_a_drafter_is_not_asked_for_what_ended_while_the_cheapest_worked(change):
    async def scenario():
        answer, asked = asyncio.Future(), []
        port = SimpleNamespace(propose=lambda call: asked.append(call) or answer, close=list)
        verifier = SimpleNamespace(longest_chain=None)
        proposer = Proposer(verifier, None, lambda *_: port, lambda: 0.0, list)
        drafters = {"cheap": DraftParams({"r": 2}), "model": DraftParams({"r": 2}, skip_from=9)}
        replicas = {name: DrafterInfo(name, "", 2) for name in drafters}
        proposer.follow(Plan(drafters, replicas))
        job = RunningRequest("r", Request("r", (1, 2), 9), [1, 2])
        drafting = asyncio.ensure_future(proposer.propose([job], {}))
        await asyncio.sleep(0)
        if change == "plan":
            proposer.follow(Plan({"cheap": drafters["cheap"]}, {"cheap": replicas["cheap"]}))
        else:
            job.dropped = True
            proposer.release("r")
        answer.set_result(DraftReply(Drafts.none(), 1, 0.0))
        return list((await drafting).calls), len(asked)

    assert asyncio.run(scenario()) == (["cheap"], 1)
