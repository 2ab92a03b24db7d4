"""A drafter's time and memory as its history grows, on random text with Zipf's frequencies."""

import time

import numpy as np
import typer

from controller.protocol.drafter import Origin
from controller.protocol.forest import Forest
from controller.protocol.observations import TOP_TOKENS, Observation, Observed
from controller.protocol.requests import Sampling
from workers.drafters.protocol import Prompt
from workers.drafters.recycling.drafter import RecyclingDrafter, warm_up
from workers.drafters.recycling.options import RecyclingOptions


def main(requests: int = 32, steps: int = 64) -> None:
    warm_up()
    for name in "recycling", "suffix":
        drafter, random = (
            RecyclingDrafter(RecyclingOptions(), name == "suffix"),
            np.random.default_rng(0),
        )
        served = 0
        for tokens in 10_000, 100_000, 1_000_000, 10_000_000:
            while served < tokens:
                drafter.observe("", _observation(_text(random, 1, 1002), 1000))
                drafter.release("0")
                served += 1000
            texts, seconds = _text(random, requests, 512 + 8 * steps), []
            for length in range(512, texts.shape[1] - 8, 8):
                step, origin = _observation(texts[:, length - 2 :], 8), Origin("", 512)
                prompts = [
                    Prompt(str(i), text[: length + 8], Sampling(), 30, 0.05, origin=origin)
                    for i, text in enumerate(texts)
                ]
                started = time.perf_counter()
                drafter.observe("", step)
                drafter.propose(prompts)
                seconds.append(time.perf_counter() - started)
            size, usual = drafter.history.size / 2**20, 1e3 * np.median(seconds)
            print(f"{name} after {tokens:,} tokens: {usual:.2f} ms a step, {size:.0f} MiB")
            for request in range(requests):
                drafter.release(str(request))
            served += requests * 8 * steps


def _text(random: np.random.Generator, count: int, length: int) -> np.ndarray:
    return np.exp(random.uniform(0, np.log(50_000), (count, length))).astype(np.int64)


def _observation(texts: np.ndarray, rows: int) -> Observation:
    """A step that accepts a chain for each text, whose second token is the anchor."""
    requests = tuple(
        Observed(str(i), "", i, rows, text[0], text[1], tuple(text[2 : 2 + rows]))
        for i, text in enumerate(texts[:, : 2 + rows].tolist())
    )
    tokens = texts[:, 2 : 2 + rows].reshape(-1, 1) + np.arange(TOP_TOKENS)
    chances = np.broadcast_to(0.4 * 0.6 ** np.arange(TOP_TOKENS), tokens.shape)
    chains = Forest.of_chains(texts[:, 2 : 1 + rows].tolist())
    return Observation(requests, chains, np.hstack([tokens, chances], dtype=np.float32))


if __name__ == "__main__":
    typer.run(main)
