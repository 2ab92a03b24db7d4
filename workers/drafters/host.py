"""Keeps the requests' tokens for a drafter, so that calls carry only the new ones."""

import time
from collections.abc import Hashable, Mapping

import numpy as np

from controller.drafts import Drafts
from controller.forest import Ints
from controller.messages import DraftCall, DrafterInfo, DraftReply, DraftRequest
from workers.drafters.protocol import Drafter, Prompt
from workers.features import FeatureQuery, Features

_NO_TOKENS = np.zeros(0, np.int64)
_STEP_POSITIONS = 64  # more than nearly any step accepts, so an up-to-date request stays so


class DrafterHost:
    def __init__(self, name: str, drafter: Drafter) -> None:
        self.info = DrafterInfo(
            name, drafter.node_type, drafter.draft_length, drafter.sequential,
            windowed=drafter.windowed, drafts_ahead=not drafter.features,
        )  # fmt: skip
        self.drafter = drafter
        self._tokens: dict[str, Ints] = {}

    def queries(self, call: DraftCall) -> dict[Hashable, FeatureQuery]:
        """What to ask each verifier before this call. A long backlog takes several calls."""
        queries: dict[Hashable, FeatureQuery] = {}
        allowance = min((request.catch_up for request in call.requests), default=0)
        for request in call.requests if self.drafter.features else ():
            known = self.drafter.features_known(request.id)
            anchor = request.start + len(request.tokens) - 1
            count = min(anchor - known, _STEP_POSITIONS + allowance)
            allowance -= max(0, count - _STEP_POSITIONS)
            query = queries.setdefault(request.verifier, FeatureQuery(self.drafter.features, {}))
            query.positions[request.id] = range(known, known + count)
        return queries

    def propose(self, call: DraftCall, features: Mapping[str, Features] = {}) -> DraftReply:
        started = time.perf_counter()
        try:
            prompts = [self._extend(r, features.get(r.id)) for r in call.requests]
            drafts = self.drafter.propose(prompts) if prompts else Drafts.none()
            behind = {
                p.id: lag for p in prompts if not p.guessed and (lag := self.drafter.behind(p)) > 0
            }
        except Exception:
            for failed in call.requests:  # what it holds of them may be half written
                self.drafter.release(failed.id)
            raise
        finally:
            # Last, because a request may be cancelled while its call is waiting to be sent.
            for request in call.release:
                self._tokens.pop(request, None)
                self.drafter.release(request)
        return DraftReply(drafts, len(self._tokens), time.perf_counter() - started, behind=behind)

    def reset(self) -> None:
        self.propose(DraftCall(release=tuple(self._tokens)))

    def _extend(self, request: DraftRequest, features: Features | None) -> Prompt:
        known = self._tokens.get(request.id, _NO_TOKENS)[: request.start]
        tokens = self._tokens[request.id] = np.append(known, np.array(request.tokens, np.int64))
        text = np.append(tokens, request.stem) if request.stem else tokens
        terms = request.sampling, request.depth, request.cutoff, features, request.catch_up
        return Prompt(request.id, text, *terms, request.window, len(request.stem), request.draws)
