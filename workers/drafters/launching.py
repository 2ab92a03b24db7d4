"""What the drafters that run in CUDA graphs share: their prompts' inputs, and their results."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.drafters.protocol import Prompt
from workers.kernels.gpu.drafting import Prompts
from workers.runtime.events import Event
from workers.runtime.gpu.settings import to_records
from workers.runtime.layout import Span
from workers.runtime.staging import Download, Fields, Staging

_FLOATS = "temperature", "top_p", "min_p", "cutoff"
_TYPES = {
    **dict.fromkeys(Prompts._fields, torch.int32), **dict.fromkeys(_FLOATS, torch.float32),
    "seed": torch.int64,
}  # fmt: skip
_REACH_WEIGHT = 0.25  # of the latest call, in the moving average
_MIN_CUTOFF = float(np.finfo(np.float32).tiny)


def prompt_fields(count: int) -> Fields:
    return {name: ((count,), dtype) for name, dtype in _TYPES.items()}


def describe(prompts: Sequence[Prompt]) -> dict[str, NDArray[Any]]:
    """Returns the values of `prompt_fields`."""
    records = to_records([prompt.sampling for prompt in prompts])
    return {
        **{name: records[name] for name in ("temperature", "top_k", "top_p", "min_p")},
        "seed": records["seed"].view(np.int64),
        "draws": np.array([prompt.draws for prompt in prompts]),
        "length": np.array([len(prompt.tokens) for prompt in prompts]),
        "level": np.zeros(len(prompts), np.int64),
        "depth": np.array([prompt.depth for prompt in prompts]),
        "cutoff": np.array([max(prompt.cutoff, _MIN_CUTOFF) for prompt in prompts]),
    }


def staged_prompts(staged: Staging) -> Prompts:
    return Prompts(*(staged[name] for name in Prompts._fields))


def passes_for(spans: Sequence[Span], max_rows: int, max_pages: int) -> Iterator[slice]:
    """Splits the spans into passes that fit a graph's inputs."""
    first = rows = pages = 0
    for index, span in enumerate(spans):
        rows, pages = rows + len(span.tokens), pages + len(span.pages)
        if rows > max_rows or pages > max_pages:
            yield slice(first, index)
            first, rows, pages = index, len(span.tokens), len(span.pages)
    yield slice(first, len(spans))


class Reach:
    """The host cannot see a tree fall below its cutoff in time to stop it. So a call drafts one
    level more than recent calls needed."""

    def __init__(self) -> None:
        self._levels = 4.0

    def depth_of(self, prompt: Prompt) -> int:
        return min(prompt.depth, round(self._levels) + 1) if prompt.cutoff else prompt.depth

    def learn(self, needed: int) -> None:
        self._levels += _REACH_WEIGHT * (needed - self._levels)


class Outputs:
    """The results of a call's graphs, on their way to the host. Only the last is waited for."""

    def __init__(self) -> None:
        self._started = Event()
        self._downloads: list[Download] = []

    def add(self, tensors: Sequence[Tensor]) -> None:
        """Call it before the next graph, which may overwrite the tensors."""
        self._downloads.append(Download(tensors))

    def wait(self) -> None:
        self._downloads[-1].done.wait()

    def collect(self) -> tuple[list[NDArray[Any]], float]:
        """Returns each result, joined over the graphs, and the device's time in seconds."""
        seconds = self._downloads[-1].done.seconds_since(self._started)
        parts = zip(*(download.arrays for download in self._downloads), strict=True)
        return [np.concatenate(own) if own[1:] else own[0] for own in parts], seconds
