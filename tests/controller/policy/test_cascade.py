import math
from dataclasses import replace

import numpy as np

from controller.policy.cascade import AddedTokens, credit
from controller.protocol.candidates import Candidates, Proposal
from controller.protocol.forest import Forest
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
    stats.learn(np.full(1000, 5.0), np.full(1000, np.nan))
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
