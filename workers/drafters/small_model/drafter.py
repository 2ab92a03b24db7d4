"""Drafts chains, one level for the whole batch in each forward pass."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from controller.drafts import Drafts, Node, to_drafts
from controller.forest import ANCHOR, Ints
from controller.messages import Sampling
from workers.drafters.guessing import guess
from workers.drafters.paging import DrafterCache, Held
from workers.drafters.protocol import Drafter, Prompt
from workers.drafters.small_model.passes import predictor
from workers.options import RuntimeOptions
from workers.runtime.layout import Span
from workers.runtime.model import Model

_CATCH_UP_TOKENS = 512  # for one call, so that a long prompt holds up no step for long
_STEP_TOKENS = 12  # that a request is always allowed, which is more than most steps bring
_LEAST_RUNNER_UP = 0.02  # survival


class SmallModelDrafter(Drafter):
    draft_length = 10
    sequential = windowed = True

    def __init__(self, model: Model, target_vocabulary: int, options: RuntimeOptions) -> None:
        self.node_type = model.device.name
        context = model.config.max_position_embeddings
        self.cache = DrafterCache(model.cache_shape({}), model.device, options, context)
        self._vocabulary = min(model.config.vocab_size, target_vocabulary)  # the rest is padding
        self._predict = predictor(model, self.cache, self._vocabulary, options)
        self.propose([Prompt("warm-up", np.zeros(2, np.int64), Sampling(), 1, 0.0)])
        self.release("warm-up")

    def propose(self, prompts: Sequence[Prompt]) -> Drafts:
        """Beside each token of a chain is its runner-up, as a leaf."""
        trees: list[list[Node]] = [[] for _ in prompts]
        tips, survival = [ANCHOR] * len(prompts), [1.0] * len(prompts)
        caches = self._caches(prompts)
        inputs, growing = _catch_up(prompts, caches)
        for level in range(max(prompt.depth for prompt in prompts)):
            if not inputs:
                break
            spans = [self._append(caches[i], new) for i, new in inputs.items()]
            place = {i: at for at, i in enumerate(inputs)}
            predictions, inputs = self._predict(spans, [place[i] for i in growing]), {}
            for i, (logits, listed) in zip(growing, predictions, strict=True):
                prompt, tree = prompts[i], trees[i]
                best, *others = guess(logits, prompt, level, 2, listed)
                tree += (
                    Node(tips[i], *o)
                    for o in others
                    if survival[i] * o.confidence >= _LEAST_RUNNER_UP
                )
                tree.append(Node(tips[i], *best))
                tips[i], survival[i] = len(tree) - 1, survival[i] * best.confidence
                if level + 1 < prompt.depth and survival[i] >= prompt.cutoff:
                    inputs[i] = np.array([best.token])
            growing = list(inputs)
        return to_drafts(trees)

    def behind(self, prompt: Prompt) -> int:
        return self.cache.behind(prompt.id, prompt.tokens)

    def release(self, request: str) -> None:
        self.cache.release(request)

    def _caches(self, prompts: Sequence[Prompt]) -> dict[int, Held]:
        """For the prompts that there is room for, with rejected guesses forgotten."""
        by_request, caches = defaultdict(list), dict[int, Held]()
        for index, prompt in enumerate(prompts):
            by_request[prompt.id].append(index)
        for request, own in by_request.items():
            first, texts = prompts[own[0]], [prompts[index].tokens for index in own]
            shape = (
                len(first.tokens) - first.guessed,
                max(prompts[index].depth for index in own) - 1,
            )
            caches.update(
                zip(
                    own,
                    self.cache.prepare(request, texts, *shape, first.window, by_request),
                    strict=False,
                )
            )
        return caches

    def _append(self, held: Held, tokens: Ints) -> Span:
        # The target may have emitted a padding token, for which this model has no embedding.
        span = held.span(np.where(tokens < self._vocabulary, tokens, 0).tolist())
        held.tokens = np.append(held.tokens, tokens)
        return span


def _catch_up(
    prompts: Sequence[Prompt], caches: dict[int, Held]
) -> tuple[dict[int, Ints], list[int]]:
    """The tokens to read first for each prompt, and the prompts that this brings up to date."""
    inputs, current = {}, []
    allowance = min(_CATCH_UP_TOKENS, *(prompt.catch_up for prompt in prompts))
    for i, held in caches.items():
        unread = held.view(prompts[i].tokens)[len(held.tokens) :]
        inputs[i] = unread[: allowance + _STEP_TOKENS]
        allowance -= max(0, len(inputs[i]) - _STEP_TOKENS)
        if len(inputs[i]) == len(unread):
            current.append(i)
    return inputs, current
