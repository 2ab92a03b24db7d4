"""Collects the results of one batch, from which a verifier builds its verdict."""

from functools import cached_property

import numpy as np

from controller.protocol.arrays import Ints
from controller.protocol.drafts import Distributions
from controller.protocol.observations import TopTokens
from controller.protocol.requests import Logprob, Tokens
from controller.protocol.verifier import UNKNOWN, Batch, Verdict


class Results:
    def __init__(self, batch: Batch) -> None:
        self.emitted: dict[str, Tokens] = {}
        self.logprobs: dict[str, tuple[Logprob, ...]] = {}
        self.top_tokens: dict[str, TopTokens] = {}
        self.reused: dict[str, int] = {}
        self.refused: dict[str, str] = {}
        self.preempted: list[str] = []
        self.verified = np.zeros(len(batch.drafts), np.bool_)
        self.prefill_rows, self.seconds = 0, 0.0
        self.predicted = np.full(len(batch.drafts), UNKNOWN) if batch.predict else None
        self.has_q, self._batch = batch.q is not None, batch

    @cached_property
    def _first_nodes(self) -> dict[str, int]:
        decode = self._batch.decode
        return dict(zip(decode, self._batch.drafts.bounds(len(decode)), strict=False))

    def draft_distributions(self, request: str, rows: int) -> Distributions | None:
        """Returns the draft distributions (q) of a request's nodes, or None if they have none."""
        if self._batch.q is None or rows == 1:
            return None
        q = self._batch.q[self._first_nodes[request] :][: rows - 1]
        return q if q.any() else None

    def count_rows(self, request: str, rows: int) -> None:
        """Records rows that were computed: a prefill chunk, or an anchor and its first nodes."""
        if request in self._first_nodes:
            self.verified[self._first_nodes[request] :][: rows - 1] = True
        elif request in self._batch.prefill:
            self.prefill_rows += rows

    def predict(self, request: str, picks: Ints) -> None:
        """Records the target's pick after each node. `picks` starts at the anchor's row."""
        if self.predicted is not None and len(picks) > 1:
            self.predicted[self._first_nodes[request] :][: len(picks) - 1] = picks[1:]

    def refuse_grammar(self, request: str, error: Exception) -> None:
        self.refused[request] = f"The reply cannot follow its schema: {error}"

    def verdict(self, prefilled: dict[str, int], free_tokens: int, requests: int) -> Verdict:
        return Verdict(
            emitted=self.emitted,
            prefilled=prefilled,
            reused=self.reused,
            preempted=tuple(self.preempted),
            free_tokens=free_tokens,
            requests=requests,
            seconds=self.seconds,
            verified=self.verified,
            prefill_rows=self.prefill_rows,
            logprobs=self.logprobs,
            refused=self.refused,
            predicted=self.predicted,
            top_tokens=self.top_tokens,
        )
