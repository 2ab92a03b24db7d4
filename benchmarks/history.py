"""What drafts gain from earlier requests and from a `prediction`, for one client."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import typer
from drafters import CalibratedFixed, chat_request, run, start

from cluster.settings.schema import Settings
from cluster.tools.bench.workload import read_workload
from controller.protocol.requests import Request
from controller.service import Controller
from controller.telemetry.counters import Counters
from workers.checkpoints.checkpoint import Checkpoint

MODEL, BUDGETS, MAX_TOKENS = Settings().model, (7, 15, 63), 128

# An agent gives the same few instructions again and again, with other names in them.
TASKS = (
    "Write a Python script that connects to the PostgreSQL database {0} and exports the table {1} "
    "to a CSV file. Reply with the code only.",
    "Write a GitHub Actions workflow that runs the pytest tests of the service {0} on each push to "
    "the branch {1}. Reply with the YAML only.",
    "Write a Kubernetes Deployment for the service {0} in the namespace {1}, with three replicas. "
    "Reply with the YAML only.",
    "Write a Flask application called {0} with routes to list, create and delete {1}. "
    "Reply with the code only.",
)
NAMES = (
    ("billing", "invoices"), ("search", "queries"), ("shop", "orders"), ("mailer", "messages"),
    ("library", "books"), ("clinic", "visits"), ("travel", "tickets"), ("school", "courses"),
    ("garage", "repairs"), ("bank", "accounts"), ("cinema", "films"), ("hotel", "rooms"),
)  # fmt: skip

app = typer.Typer()


class FixedBudget(CalibratedFixed):
    """Verifies the likeliest nodes of each step, up to a number."""

    lag = 0

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes

    def nodes(self, ranked, step_cost) -> int:
        return min(self._nodes, len(ranked))


class Tally:
    """Runs requests under several variants, whose replies must be the same."""

    def __init__(self, controller: Controller) -> None:
        self._controller, self._replies = controller, {}
        self._counted, self._seconds = defaultdict(Counters), defaultdict(float)

    async def run(
        self, variant: str, request: Request, drafters: list[str], budget: int | None
    ) -> list[int]:
        """With no `budget`, the policy is `adaptive`."""
        await self._controller.use_policy("adaptive" if drafters else "off", None, drafters)
        if budget is not None:
            self._controller.router.speculation.policy = FixedBudget(budget)
        reply, seconds, counted = await run(self._controller, request)
        assert self._replies.setdefault(request.tokens, reply) == reply, "the replies differ"
        self._counted[variant] += counted
        self._seconds[variant] += seconds
        return reply

    def print(self, title: str) -> None:
        for variant, counted in self._counted.items():
            rate = counted.decoded_tokens / self._seconds[variant]
            print(f"{title}, {variant}: {counted.tokens_per_step:.2f} a step, {rate:.1f} tokens/s")


async def serve_history(controller: Controller, texts: list[str], drafters: list[str]) -> None:
    """All at once, and with no draft verified, so the drafters learn only the replies' own rows."""
    await controller.use_policy("adaptive", None, drafters)
    controller.router.speculation.policy = FixedBudget(0)
    requests = [await chat_request(MODEL, text, MAX_TOKENS) for text in texts]
    await controller.open("history")
    await controller.update("history", [replace(r, id=str(i)) for i, r in enumerate(requests)], [])
    left = len(requests)
    while left:
        left -= sum(output.final for output in (await controller.collect("history"))[0])


@app.command()
def budgets(history: Path, workloads: list[Path], prompts: int = 8, earlier: int = 50) -> None:
    """Tokens a step at fixed budgets, after `earlier` other prompts of HISTORY. Each workload
    gives evenly spaced prompts with odd numbers, as the drafter was fitted on even ones."""

    async def measure() -> None:
        odd = {path.stem: read_workload(path)[1::2] for path in workloads}
        chosen = {
            name: [own[i * len(own) // prompts] for i in range(prompts)]
            for name, own in odd.items()
        }
        measured = {text for texts in chosen.values() for text in texts}
        # Each budget has a drafter of its own, which has not seen the prompt under another.
        recycling = {budget: f"recycling:nodes={budget}" for budget in BUDGETS}
        controller = await start(MODEL, [*recycling.values(), "retrieval"])
        others = [text for text in read_workload(history) if text not in measured]
        await serve_history(controller, others[:earlier], list(recycling.values()))
        for name, texts in chosen.items():
            tally = Tally(controller)
            for text, budget in product(texts, BUDGETS):
                request = await chat_request(MODEL, text, MAX_TOKENS)
                await tally.run(f"recycling at {budget}", request, [recycling[budget]], budget)
                await tally.run(f"retrieval at {budget}", request, ["retrieval"], budget)
            tally.print(name)

    asyncio.run(measure())


@app.command()
def agent(earlier: int = 8, later: int = 3) -> None:
    """Each task is first done for the `earlier` names. Then `later` of those jobs come again, and
    as many with new names. Every prompt starts with a job number of its own."""

    async def measure() -> None:
        variants, numbers = ["retrieval", "recycling", "suffix"], count(1040)
        controller = await start(MODEL, variants)

        def jobs(names: Sequence[tuple[str, str]]) -> list[str]:
            return [f"Job {next(numbers)}. {t.format(*own)}" for own, t in product(names, TASKS)]

        await serve_history(controller, jobs(NAMES[:earlier]), variants[1:])
        for title, names in (
            ("The same jobs", NAMES[:later]),
            ("New names", NAMES[earlier:][:later]),
        ):
            tally = Tally(controller)
            for text, name in product(jobs(names), variants):
                await tally.run(name, await chat_request(MODEL, text, MAX_TOKENS), [name], None)
            tally.print(title)

    asyncio.run(measure())


@app.command()
def prediction(edits: Path, prompts: int = 8) -> None:
    """Two kinds of edit, with no history. The file of an EDITS prompt is its own prediction. A task
    of the agent has, as its prediction, the reply to that task for other names."""

    async def measure() -> None:
        drafter = ["recycling:history_mib=0"]
        controller, tokenizer = await start(MODEL, drafter), Checkpoint.find(MODEL).tokenizer

        async def compare(tally: Tally, text: str, expected: list[int]) -> None:
            request = await chat_request(MODEL, text, 2 * MAX_TOKENS)
            await tally.run("without", request, drafter, None)
            await tally.run("with", replace(request, prediction=tuple(expected)), drafter, None)

        tally = Tally(controller)
        for text in read_workload(edits)[:prompts]:
            await compare(tally, text, tokenizer.encode(re.search("```.*", text, re.S)[0]).ids)
        tally.print("The file is in the prompt")
        tally = Tally(controller)
        for task in TASKS:
            first = await chat_request(MODEL, task.format(*NAMES[0]), 2 * MAX_TOKENS)
            file = await Tally(controller).run("", first, drafter, None)
            for names in NAMES[1:][: prompts // len(TASKS)]:
                await compare(tally, task.format(*names), file)
        tally.print("The file is only in the prediction")

    asyncio.run(measure())


if __name__ == "__main__":
    app()
