"""Finds the earlier positions that a text is likeliest to go on from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.forest import Ints
from workers.drafters.matching import find_matches
from workers.drafters.retrieval.spec import RetrievalOptions
from workers.weights import MappedMatrix

_LENGTH_WEIGHT = 0.1  # of a match's log length, beside the cosine of its hidden state
_SEMANTIC_CANDIDATES = 16  # embeddings are compared for the best-ranked positions only


class Source(NamedTuple):
    position: int
    similarity: float  # of the hidden states before it and before the token that was sought
    matched: int  # tokens that are equal, ending here; 0 for a semantic match


class Search:
    def __init__(self, options: RetrievalOptions, embedding: MappedMatrix) -> None:
        self._options, self._embedding = options, embedding

    def for_anchor(self, tokens: Ints, contexts: NDArray[np.float32]) -> list[Source]:
        """Best first. Each goes on with another token."""
        anchor = len(tokens) - 1
        ends, lengths = find_matches(tokens)
        if not (self._options.exact and len(ends)):
            similarity = self._similarity(contexts[:anchor], contexts[anchor])
            return list(self._semantic(tokens, similarity, [int(tokens[-1])]).values())
        similarity = self._similarity(contexts[ends], contexts[anchor])
        score = similarity + _LENGTH_WEIGHT * np.log(lengths)
        ranked = np.argsort(score, kind="stable")[::-1]
        _, firsts = np.unique(tokens[ends[ranked] + 1], return_index=True)
        best = ranked[np.sort(firsts)][: max(self._options.copies, 1)]
        return [Source(int(ends[i]), float(similarity[i]), int(lengths[i])) for i in best]

    def for_branches(
        self, tokens: Ints, contexts: NDArray[np.float32], source: Source, branches: list[int]
    ) -> dict[int, Source]:
        """The best source for each branch that has one. The anchor has no hidden state yet, so
        that of its source stands in."""
        anchor = len(tokens) - 1
        similarity = self._similarity(contexts[:anchor], contexts[source.position + 1])
        found = {}
        for branch in branches if self._options.exact else ():
            if len(ends := np.flatnonzero(tokens[:anchor] == branch)[::-1]):
                end = int(ends[similarity[ends].argmax()])
                found[branch] = Source(
                    end, float(similarity[end]), 1 + (tokens[end - 1] == tokens[-1])
                )
        return found | self._semantic(tokens, similarity, [b for b in branches if b not in found])

    def _similarity(
        self, rows: NDArray[np.float32], query: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        return rows @ query if self._options.rerank else np.zeros(len(rows), np.float32)

    def _semantic(
        self, tokens: Ints, similarity: NDArray[np.float32], sought: list[int]
    ) -> dict[int, Source]:
        if not (self._options.semantic and sought and len(similarity)):
            return {}
        rank = similarity + np.arange(len(similarity)) * 1e-9  # ties go to the latest
        count = min(_SEMANTIC_CANDIDATES, len(rank))
        best = np.argpartition(rank, -count)[-count:]
        best = best[np.argsort(-rank[best])]
        vectors = self._embedding.rows(np.append(tokens[best], sought))
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        close = vectors[count:] @ vectors[:count].T >= self._options.threshold
        return {
            token: Source(int(end := best[row.argmax()]), float(similarity[end]), 0)
            for token, row in zip(sought, close, strict=True)
            if row.any()
        }
