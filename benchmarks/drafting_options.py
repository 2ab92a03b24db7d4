"""Each drafting option on and off, in turn on each prompt, at concurrency 1."""

import asyncio
import math
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import typer
from drafters import CalibratedFixed, chat_request, run, start

from cluster.deploy.embedded import run_server
from cluster.settings.loading import parse_settings
from cluster.tools.bench.load import run_load
from cluster.tools.bench.workload import read_workload
from controller.config import DraftingOptions
from controller.policy.cascade import AddedTokens
from controller.telemetry.counters import Counters
from workers.checkpoints.checkpoint import Checkpoint

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)

app = typer.Typer()


@app.command()
def ahead(workload: Path, prompts: int = 4, max_tokens: int = 64) -> None:
    """Through HTTP, timed from the first token. It needs two cores."""
    texts, options = read_workload(workload)[:prompts], {"max_tokens": max_tokens, "temperature": 0}
    seconds, counted = defaultdict(list), defaultdict(Counters)
    for threads, ways in (1, {"ahead": True, "a core each": False}), (2, {"in turns": False}):
        settings = {
            "model": LARGE,
            "drafter": SMALL,
            "threads": threads,
            "draft_ahead": "ahead" in ways,  # which gives the drafter a process of its own
            "kv_cache_memory_bytes": "2GiB",
        }
        with run_server(parse_settings(settings)) as server:
            asyncio.run(run_load(server.url, ["Count from one to twenty."], 1, options))
            for text in texts:
                for way, on in ways.items():
                    server.call("use_drafting_options", DraftingOptions(ahead=on))
                    before = server.status().counters
                    [reply], _ = asyncio.run(run_load(server.url, [text], 1, options))
                    seconds[way].append(reply.seconds_per_token)
                    counted[way] += server.status().counters - before
    for way, c in counted.items():
        ratios = np.array(seconds[way]) / seconds["ahead"]
        print(
            f"{way}: {1 / np.mean(seconds[way]):.1f} tokens/s, {c.tokens_per_step:.2f} a step, "
            f"{c.ahead_steps / max(c.draft_steps, 1):.0%} hidden, "
            f"{1e3 * c.draft_seconds / max(c.draft_steps, 1):.0f} ms of waiting a step; ahead is "
            f"{np.median(ratios):.2f} times that ({ratios.min():.2f} to {ratios.max():.2f})"
        )


@app.command()
def repair(workload: Path, model: str = LARGE, drafter: str = SMALL, prompts: int = 8) -> None:
    texts = read_workload(workload)[:prompts]
    asyncio.run(compare(texts, model, drafter, DraftingOptions(repair=True), None))


@app.command()
def cheap_first(workload: Path, prompts: int = 8) -> None:
    """`recycling` and a small model, with and without skipping the model. The first two prompts
    only let the controller learn."""

    async def measure() -> None:
        controller, counted = await start(LARGE, ["recycling", SMALL]), defaultdict(Counters)
        never = partial(patch.object, AddedTokens, "skip_from", return_value=math.inf)
        for index, text in enumerate(read_workload(workload)[: 2 + prompts]):
            request = await chat_request(LARGE, text, 128)
            for way in ("on", "off") if index % 2 else ("off", "on"):
                with nullcontext() if way == "on" else never():
                    _, seconds, counters = await run(controller, replace(request, cache_salt=way))
                counted[way] += replace(counters, seconds=seconds) if index > 1 else Counters()
        for way, c in counted.items():
            print(
                f"{way}: {c.decoded_tokens / c.seconds:.1f} tokens/s, {c.tokens_per_step:.2f} a "
                f"step; {c.draft_seconds:.1f} s of drafting, catching up included"
            )

    asyncio.run(measure())


@app.command()
def window(workload: Path, context: int = 4000, prompts: int = 2) -> None:
    """Each prompt comes after the others' text. Drafts are 4 tokens deep, and verified whole."""
    texts, tokenizer = read_workload(workload), Checkpoint.find(MEDIUM).tokenizer
    filler = tokenizer.encode("\n\n".join(texts[prompts:] * 9)).ids
    padded = [
        f"{tokenizer.decode(filler[: context - len(tokenizer.encode(text))])}\n\n{text}"
        for text in texts[:prompts]
    ]
    asyncio.run(compare(padded, MEDIUM, SMALL, DraftingOptions(window=True), 4))


async def compare(
    texts: list[str], model: str, drafter: str, on: DraftingOptions, depth: int | None
) -> None:
    controller = await start(model, [drafter])
    if depth:
        await controller.use_policy("fixed", depth)
        controller.router.speculation.policy = CalibratedFixed()
    seconds, counted = defaultdict(float), defaultdict(Counters)
    for index, text in enumerate(texts):
        request, replies = await chat_request(model, text, 128), set()
        for way in ("on", "off") if index % 2 else ("off", "on"):
            await controller.use_drafting_options(on if way == "on" else DraftingOptions())
            reply, taken, counters = await run(controller, request)
            replies.add(tuple(reply))
            seconds[way] += taken
            counted[way] += counters
        assert len(replies) == 1, "the replies differ"
    for way, c in counted.items():
        print(
            f"{way}: {c.decoded_tokens / seconds[way]:.1f} tokens/s, "
            f"{c.tokens_per_step:.2f} a step; {c.accepted / c.verified:.1%} of nodes accepted; "
            f"{c.draft_seconds:.1f} s of drafting, catching up included"
        )


if __name__ == "__main__":
    app()
