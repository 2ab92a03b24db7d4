"""Follows one drafter's work for one verifier, and fills in the details of its parameters."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from controller.policy.cascade import AddedTokens
from controller.policy.drafter_stats import DrafterStats, DraftEstimate
from controller.policy.step_cost import StepCost
from controller.policy.trial import Trial
from controller.protocol.arrays import Bools, Ints
from controller.protocol.drafter import DrafterInfo
from controller.protocol.orders import DraftAheadParams, DraftParams
from controller.protocol.reports import CallStats, Report
from controller.protocol.verifier import VerifierInfo
from controller.scheduling.batching import Job
from controller.scheduling.speculation import SpeculationState
from controller.scheduling.windows import Windows
from controller.telemetry.steps import NodeOutcomes
from cost_models.drafting import DraftWork

_MIN_CATCH_UP = 16
_STEP_TOKENS = 10  # for each request; a call that reads more is catching up
_MIN_TIMEOUT, _FIRST_TIMEOUT = 1.0, 10.0  # seconds
# A step waits unless all its requests were drafted for ahead. Larger batches use two cohorts.
_MAX_AHEAD = 4
_WAITED_WEIGHT = 0.1


class DrafterTracker:
    def __init__(self, speculation: SpeculationState, verifier: VerifierInfo) -> None:
        self.stats = DrafterStats()
        self.usual_seconds = 0.0  # the planned wait of a step, without any catching up
        self._speculation, self._verifier = speculation, verifier
        self._windows, self._windowed, self._ahead = Windows(), False, False
        self._trials = defaultdict[int, Trial](Trial)  # of drafting ahead, by number of requests
        self._added = AddedTokens()
        self._processed: dict[str, int] = {}  # tokens of each request, by the drafter's last reply
        self._waited = 0.5  # when drafting ahead: the recent wait, as a share of a call's time

    def estimate(
        self, drafter: DrafterInfo, jobs: Sequence[Job], depths: Ints, lengths: Ints,
        remaining: Ints, step_cost: StepCost,
    ) -> DraftEstimate:  # fmt: skip
        drafting_options, requests = self._speculation.drafting_options, [job.id for job in jobs]
        self._windowed = drafting_options.window and drafter.windowed
        self._ahead = self._can_draft_ahead(drafter, step_cost) and (
            self._trials[len(jobs)].on if drafting_options.ahead is None else drafting_options.ahead
        )
        visible = np.minimum(lengths, self._windows.sizes(jobs)) if self._windowed else lengths
        backlog = np.minimum(
            lengths - [self._processed.get(request, 0) for request in requests], visible
        )
        estimate = self.stats.estimate(requests, depths, visible, backlog, remaining)
        estimate = replace(estimate, local=bool(drafter.beside))
        return estimate.scaled_by(self._waited) if self._ahead else estimate

    def complete(
        self, params: DraftParams, jobs: Sequence[Job], estimate: DraftEstimate, step_cost: StepCost
    ) -> DraftParams:
        """Adds to a policy's choice the expected time, the timeout and the drafting options."""
        asked = np.array([r in params.depths or r in params.probes for r in estimate.requests])
        unit_costs, catch_up = estimate.unit_costs, params.catch_up
        self.usual_seconds = usual = estimate.seconds_for(asked, step_cost.requests / len(asked))
        if step_cost.limit < math.inf:  # catch up only as far as fits into the step limit
            free_seconds = step_cost.limit - usual - step_cost.requests / step_cost.plain_rate
            fitting = int(free_seconds / unit_costs.backlog) if unit_costs.backlog else 0
            catch_up = min(catch_up, max(fitting, _MIN_CATCH_UP))
        seconds = usual + unit_costs.backlog * min(int(estimate.backlog @ asked), catch_up)
        minimum = _MIN_TIMEOUT if estimate.costs_known else _FIRST_TIMEOUT
        if params.probes:
            self.stats.probe_seconds = 0.0
        return replace(
            params,
            catch_up=catch_up,
            seconds=seconds,
            timeout=max(minimum, 4 * (seconds + unit_costs.levels * int(estimate.depths.max()))),
            windows=estimate.by_request(self._windows.sizes(jobs)) if self._windowed else {},
            overlapped=step_cost.overlapped,
            draws=self._speculation.drafting_options.rejection,
            ahead=DraftAheadParams(unit_costs, usual / self._waited) if self._ahead else None,
        )

    def skip_from(self, params: DraftParams, estimate: DraftEstimate, rate: float) -> float:
        """How many tokens the cheapest drafter must expect for this one not to be worth asking."""
        if params.ahead or params.probes or not params.depths or estimate.untried:
            return math.inf
        seconds = estimate.call_seconds / len(params.depths) + float(estimate.seconds.mean())
        return self._added.skip_from(rate * seconds)

    def forecast(self, work: DraftWork | None) -> float:
        return self.stats.cost.seconds(work) if work else 0.0

    def seconds_without_catch_up(self, work: DraftWork | None) -> float:
        """Drafts made ahead count at their mean wait. Otherwise one hit would make them look
        free."""
        if self._ahead or not work:
            return self.usual_seconds
        return self.forecast(work._replace(backlog=0))

    def step_passed(self, name: str, report: Report) -> None:
        """Called for every step, even if the drafter had no part in it."""
        self.stats.time_passed(report.seconds / report.cohorts)
        self._added.age(requests := len(report.decode))
        if requests in self._trials and report.cohorts == 1 and not report.prefill:
            call = report.drafted.calls.get(name) if report.drafted else None
            ahead = call.waited is not None if call else self._ahead
            tokens = sum(map(len, report.verdict.emitted.values()))
            self._trials[requests].record(ahead, tokens, report.seconds)

    def record(
        self, report: Report, call_stats: CallStats, scoring_seconds: float, analysed: bool
    ) -> None:
        """Called for every call. Calls that catch up are rare, so all of them are learnt from."""
        if analysed or (
            call_stats.work and call_stats.work.backlog > _STEP_TOKENS * len(report.decode)
        ):
            self._learn_cost(call_stats, scoring_seconds)
        read = (report.lengths - call_stats.unread).tolist()
        self._processed.update(
            compress(zip(report.decode, read, strict=True), call_stats.depths.tolist())
        )

    def learn(
        self, name: str, jobs: Sequence[Job | None], report: Report, outcomes: NodeOutcomes,
        credited: Bools,
    ) -> None:  # fmt: skip
        """Learns what the drafts gained. Only the nodes that are `credited` to it count."""
        assert report.drafted
        candidates, call_stats = report.drafted.candidates, report.drafted.calls[name]
        if not (caught_up := call_stats.caught_up).any():
            return

        stats, forest, nodes = self.stats, candidates.forest, np.zeros(0, np.int64)
        if proposal := candidates.proposals.get(name):
            nodes = proposal.nodes
            stats.learn_confidence(proposal.confidence, candidates.chance[nodes])
        trees, verified = forest.tree[nodes], nodes[outcomes.kept[nodes]]
        own = nodes[credited[nodes] & caught_up[trees]]
        if (expected := report.drafted.expected) is not None:
            tokens = candidates.survival[own] * outcomes.kept[own]
            added = np.bincount(forest.tree[own], tokens, len(jobs)).astype(np.float64)
            self._added.learn(expected[caught_up], added[caught_up])
        verified_depth = np.zeros(len(jobs), np.int64)
        np.maximum.at(verified_depth, forest.tree[verified], forest.depth[verified])
        stats.learn_survivals(
            list(compress(report.decode, caught_up.tolist())),
            (caught_up.cumsum() - 1)[forest.tree[own]],
            candidates.survival[own],
            np.bincount(trees, minlength=len(jobs))[caught_up],
            verified_depth[caught_up],
        )
        if self._windowed:
            tested, unit_costs = nodes[outcomes.tested[nodes]], stats.cost.unit_costs
            self._windows.learn(jobs, forest, tested, outcomes.right, unit_costs, report.seconds)

    def forget(self, request: str) -> None:
        self.stats.forget(request)
        self._windows.forget(request)
        self._processed.pop(request, None)

    def _learn_cost(self, call_stats: CallStats, scoring_seconds: float) -> None:
        """The time of scoring is included, since a step without drafts does not need it."""
        work, seconds = call_stats.work, call_stats.seconds + scoring_seconds
        if call_stats.waited is not None:
            seconds -= call_stats.queue_seconds  # it may have queued behind its own guesses
            catching_up = work and self.forecast(work) > 2 * self.forecast(work._replace(backlog=0))
            if not (call_stats.probed or catching_up):
                waited = min(max(call_stats.waited, 0.02), 2)
                self._waited += _WAITED_WEIGHT * (waited - self._waited)
        if work:
            self.stats.learn_cost(work, seconds, call_stats.probed)

    def _can_draft_ahead(self, drafter: DrafterInfo, step_cost: StepCost) -> bool:
        """Not under a step limit, because a step that misses its drafts could exceed it."""
        apart = not drafter.beside and drafter.device != self._verifier.device
        small = step_cost.requests <= _MAX_AHEAD and not step_cost.overlapped
        return drafter.drafts_ahead and apart and small and step_cost.limit == math.inf
