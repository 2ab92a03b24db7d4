"""Stores each request's tokens for a drafter, so that a call carries only the new tokens."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from controller.protocol.arrays import Ints
from controller.protocol.drafter import DraftCall, DrafterInfo, DraftReply
from controller.protocol.drafts import Drafts
from workers.drafters.protocol import Drafter, Launched, Prompt

_HEADROOM_TOKENS = 256  # in a request's buffer, so that the buffer rarely has to grow
_NO_TOKENS = np.zeros(0, np.int64)


class Submitted(NamedTuple):
    wait: Callable[[], None] | None  # waits for the device, if it is busy; thread-safe
    replies: Callable[[], list[DraftReply]]  # one for each call


class DrafterHost:
    """Keeps each caller's requests separate, even if their ids are equal. So a late call from one
    verifier cannot affect a request that has moved to another verifier."""

    def __init__(self, name: str, drafter: Drafter) -> None:
        self.info = DrafterInfo(
            name, drafter.node_type, drafter.draft_length, drafter.sequential,
            windowed=drafter.windowed, drafts_ahead=not (drafter.features or drafter.learns),
            features=drafter.features, asynchronous=drafter.asynchronous, learns=drafter.learns,
        )  # fmt: skip
        self.drafter = drafter
        self._buffers: dict[str, dict[str, Ints]] = defaultdict(dict)  # by caller and request

    def submit(self, calls: Sequence[tuple[str, DraftCall]]) -> Submitted:
        """Runs several callers' calls as one batch. No caller's name may be a prefix of another
        caller's name."""
        started = time.perf_counter()
        with self._dropping_on_failure(calls):
            for caller, call in calls:
                self._observe(caller, call)
                self._release(caller, call.release)
            prompts = [self._prompts(caller, call) for caller, call in calls]
            batch = [prompt for own in prompts for prompt in own]
            launched = self.drafter.submit(batch) if batch else Drafts.none()
        progress = [
            self._progress(call, own) for (_, call), own in zip(calls, prompts, strict=True)
        ]
        submitting = time.perf_counter() - started

        def replies() -> list[DraftReply]:
            if isinstance(launched, Launched):
                launched.wait()
            resumed = time.perf_counter()
            with self._dropping_on_failure(calls):
                drafts, on_device = (
                    launched.result() if isinstance(launched, Launched) else (launched, 0.0)
                )
            seconds = submitting + on_device + time.perf_counter() - resumed
            answers, stop = [], 0
            for (caller, call), (behind, known) in zip(calls, progress, strict=True):
                first, stop = stop, stop + len(call.requests)
                share = (stop - first) / max(len(batch), 1)  # the rest counts as queue time
                answers.append(DraftReply(
                    drafts.of_trees(first, stop) if calls[1:] else drafts,
                    len(self._buffers.get(caller, ())), share * seconds, (1 - share) * seconds,
                    device_seconds=share * on_device, behind=behind, features_known=known,
                    shared=any(held for other, held in self._buffers.items() if other != caller),
                ))  # fmt: skip
            return answers

        return Submitted(launched.wait if isinstance(launched, Launched) else None, replies)

    def forget(self, caller: str) -> None:
        self._release(caller, list(self._buffers[caller]))
        del self._buffers[caller]

    @contextmanager
    def _dropping_on_failure(self, calls: Sequence[tuple[str, DraftCall]]) -> Iterator[None]:
        try:
            yield
        except Exception:
            for caller, call in calls:  # the drafter's state for them may be half written
                self._release(caller, [*call.release, *(request.id for request in call.requests)])
            raise

    def _observe(self, caller: str, call: DraftCall) -> None:
        for observation in call.observations:
            buffers = self._buffers[caller]
            for request in observation.requests:  # the drafter now holds them
                buffers.setdefault(request.id, _NO_TOKENS)
            self.drafter.observe(caller, observation)

    def _release(self, caller: str, requests: Sequence[str]) -> None:
        for request in requests:
            self._buffers[caller].pop(request, None)
            self.drafter.release(caller + request)

    def _prompts(self, caller: str, call: DraftCall) -> list[Prompt]:
        buffers, prompts = self._buffers[caller], []
        for request in call.requests:
            name, start, new, sampling, depth, cutoff, catch_up, window, prefix, _, _ = request
            stop, buffer = start + len(new), buffers.get(name, _NO_TOKENS)
            if start > len(buffer):  # this call was sent before an earlier one failed
                raise LookupError(f"The drafter does not hold the first {start} tokens of {name}")
            if stop > len(buffer):
                known, buffer = buffer, np.zeros(stop + _HEADROOM_TOKENS, np.int64)
                buffers[name] = buffer
                buffer[:start] = known[:start]
            buffer[start:stop] = new
            text = np.append(buffer[:stop], prefix) if prefix else buffer[:stop]
            terms = sampling, depth, cutoff, call.features.get(name), catch_up, window
            prompts.append(
                Prompt(caller + name, text, *terms, len(prefix), request.draws, request.origin)
            )
        return prompts

    def _progress(
        self, call: DraftCall, prompts: list[Prompt]
    ) -> tuple[dict[str, int], dict[str, int]]:
        """Returns, by request, the drafter's backlog in tokens and its `features_known`."""
        drafter, behind, known = self.drafter, {}, {}
        for request, prompt in zip(call.requests, prompts, strict=True):
            if not prompt.guessed and (lag := drafter.behind(prompt)) > 0:
                behind[request.id] = lag
            if drafter.features:
                known[request.id] = drafter.features_known(prompt.id)
        return behind, known
