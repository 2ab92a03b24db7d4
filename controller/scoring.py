"""Merges a step's drafts and scores them, so that all of them can compete for one budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from controller.calibration import Calibrator, logit
from controller.drafts import Drafts
from controller.forest import Bools, Floats, Forest, Ints
from controller.merging import merge


@dataclass(frozen=True)
class Proposal:
    """One drafter's part in the candidates."""

    nodes: Ints  # [its nodes] where each is among the candidates
    confidence: Floats  # [its nodes]
    evidence: Floats  # [its nodes, width] what its calibrator saw


@dataclass(frozen=True)
class Candidates:
    """Every node that a step could verify."""

    forest: Forest
    confidence: Floats  # [nodes] what the surest drafter claims, given the parent
    chance: Floats  # [nodes] the same, calibrated
    proposals: Mapping[str, Proposal] = field(default_factory=dict)

    @cached_property
    def survival(self) -> Floats:
        """[nodes] the chance of being accepted."""
        return self.forest.path_products(self.chance)

    def select(self, kept: Bools) -> "Candidates":
        """As if only the kept nodes had been drafted. They include each other's ancestors."""
        renumbered, proposals = np.cumsum(kept) - 1, {}
        for name, part in self.proposals.items():
            if (own := kept[part.nodes]).any():
                nodes = renumbered[part.nodes[own]]
                proposals[name] = Proposal(nodes, part.confidence[own], part.evidence[own])
        forest = self.forest.select(kept)
        return Candidates(forest, self.confidence[kept], self.chance[kept], proposals)


class Scorer:
    """Holds a calibrator for each drafter. The whole fleet shares them: acceptance does not depend
    on the card."""

    def __init__(self) -> None:
        self._calibrators: dict[str, Calibrator] = {}

    def score(self, drafts: Mapping[str, Drafts], sampled: Bools, form: Floats) -> Candidates:
        """For each request, `sampled` says whether its temperature is above zero, and `form` how
        well its latest drafts did."""
        drafts = {name: _finite(part) for name, part in drafts.items() if len(part.forest)}
        forest, places = merge([part.forest for part in drafts.values()])
        siblings = forest.siblings()
        claims = np.zeros((len(drafts), len(forest)))
        for claim, part, nodes in zip(claims, drafts.values(), places, strict=True):
            claim[nodes] = part.confidence

        proposals, total, votes = {}, np.zeros(len(forest)), np.zeros(len(forest))
        for index, ((name, part), nodes) in enumerate(zip(drafts.items(), places, strict=True)):
            others = np.delete(claims, index, axis=0).max(axis=0, initial=0)
            rivals = np.bincount(siblings, others)[siblings] - others
            evidence = _evidence(part, sampled, form, others[nodes], rivals[nodes])
            if name not in self._calibrators:
                self._calibrators[name] = Calibrator(evidence.shape[1])
            proposals[name] = Proposal(nodes, part.confidence, evidence)
            total[nodes] += self._calibrators[name].predict(evidence)
            votes[nodes] += 1

        # Each calibrator has seen what the other drafters claim, so their estimates are averaged.
        chance = total / votes
        chance /= np.maximum(np.bincount(siblings, chance), 1)[
            siblings
        ]  # one sibling at most is right
        return Candidates(forest, claims.max(axis=0, initial=0), chance, proposals)

    def learn(self, candidates: Candidates, tested: Bools, right: Bools) -> None:
        for name, proposal in candidates.proposals.items():
            own = tested[proposal.nodes]
            self._calibrators[name].learn(proposal.evidence[own], right[proposal.nodes][own])


def _finite(drafts: Drafts) -> Drafts:
    """One request's overflow in a model must not reach a calibrator, which would never recover."""
    if np.isfinite(drafts.confidence.sum() + drafts.signals.sum()):
        return drafts
    confidence, signals = (
        np.where(np.isfinite(x), x, 0) for x in (drafts.confidence, drafts.signals)
    )
    return replace(drafts, confidence=confidence, signals=signals)


def _evidence(
    drafts: Drafts, sampled: Bools, form: Floats, support: Floats, rivals: Floats
) -> Floats:
    """`support` is other drafters' confidence in the same node, and `rivals` in its siblings."""
    claimed, tree, first = logit(drafts.confidence), drafts.forest.tree, drafts.forest.depth == 1
    own = claimed, np.ones(len(claimed)), first
    request = sampled[tree], sampled[tree] * claimed, form[tree], form[tree] * first
    others = support > 0, support, rivals > 0, rivals
    return np.concatenate([np.array([*own, *request, *others]).T, drafts.signals], axis=1)
