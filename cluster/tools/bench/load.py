"""A closed-loop load generator for any OpenAI-compatible server."""

import asyncio
import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from workers.errors import StartupError


@dataclass(frozen=True)
class Timing:
    """The text and timing of one reply. Times are in seconds since the request was sent."""

    text: str
    tokens: int
    first_text: float
    end: float

    @property
    def seconds_per_token(self) -> float | None:
        return (self.end - self.first_text) / (self.tokens - 1) if self.tokens > 1 else None


async def run_load(
    url: str,
    prompts: Sequence[str],
    concurrency: int,
    options: dict[str, Any],
    key: str | None = None,
) -> tuple[list[Timing], float]:
    """Returns each prompt's timed reply, and the total seconds. `options` are extra request fields.

    Unless they set it, every request has its own `cache_salt`, so that none gains from another.
    """
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    slots = asyncio.Semaphore(concurrency)
    headers = {b"Authorization": f"Bearer {key}".encode()} if key else {}
    async with httpx.AsyncClient(
        base_url=url, headers=headers, limits=limits, timeout=None, trust_env=False
    ) as http:

        async def ask(index: int, prompt: str) -> Timing:
            async with slots:
                per_request = {"seed": index, "cache_salt": uuid.uuid4().hex}
                try:
                    return await _chat(http, prompt, per_request | options)
                except (httpx.HTTPError, ValueError) as error:
                    raise _failure(prompt, f"The server's answer broke off: {error!r}") from error

        started = time.perf_counter()
        timings = await asyncio.gather(*(ask(*numbered) for numbered in enumerate(prompts)))
        return timings, time.perf_counter() - started


async def _chat(http: httpx.AsyncClient, prompt: str, options: dict[str, Any]) -> Timing:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, first, text, tokens = time.perf_counter(), None, "", 0
    async with http.stream("POST", "/v1/chat/completions", json=body | options) as response:
        if response.is_error:
            raise _failure(prompt, json.loads(await response.aread())["error"]["message"])
        async for line in response.aiter_lines():
            if not line.startswith("data: {"):
                continue
            chunk = json.loads(line.removeprefix("data: "))
            if "error" in chunk:
                raise _failure(prompt, chunk["error"]["message"])
            for delta in (choice["delta"] for choice in chunk["choices"]):
                text += (delta.get("reasoning_content") or "") + (delta.get("content") or "")
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            if text and first is None:
                first = time.perf_counter() - started
    end = time.perf_counter() - started
    return Timing(text, tokens, first or end, end)


def _failure(prompt: str, reason: str) -> StartupError:
    return StartupError(f"The prompt that begins {prompt[:40]!r} failed. {reason}")
