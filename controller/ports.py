"""How the parts reach each other. Other processes and in-process objects both fit behind these."""

from collections.abc import Sequence
from typing import Protocol

from controller.messages import Batch, DraftCall, DraftReply, Event, Output, Request, Verdict
from controller.metrics import Metrics
from controller.status import Status


class WorkerLostError(Exception):
    """The worker is gone, and its state with it."""


class ControllerLostError(Exception):
    """The controller cannot be reached. It may come back, having forgotten everything."""


class RefusedError(Exception):
    """The controller will not do what it was asked to. The message says why."""


class ControllerPort(Protocol):
    async def open(self, lease: str) -> None: ...

    async def update(
        self, lease: str, submit: list[Request], cancel: list[str], events: Sequence[Event]
    ) -> None: ...

    async def collect(self, lease: str) -> tuple[list[Output], int | None]: ...

    async def status(self) -> Status: ...

    async def metrics(self) -> Metrics: ...

    async def scale(self, pool: str, replicas: int | None) -> None: ...

    async def drain(self, node: str, drained: bool) -> None: ...


class VerifierPort(Protocol):
    async def step(self, batch: Batch) -> Verdict: ...

    async def reset(self) -> None: ...


class DrafterPort(Protocol):
    async def propose(self, call: DraftCall) -> DraftReply: ...

    async def reset(self) -> None: ...
