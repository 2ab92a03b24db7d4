"""The ports between processes, over channels."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError

from cluster.channel import Address, Channel, PeerLostError
from controller.messages import Batch, DraftCall, DraftReply, Event, Output, Request, Verdict
from controller.metrics import Metrics
from controller.ports import ControllerLostError, WorkerLostError
from controller.status import Status
from workers.features import FeatureQuery, Features

NAMESPACE = "dcut"
_LOCATE_SECONDS = 5.0


def node_address() -> str:
    """Where other nodes reach this one."""
    address: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    return address


class RemoteWorker:
    def __init__(self, address: Address, timeout: float) -> None:
        self.channel, self._timeout = Channel(address), timeout

    async def reset(self) -> None:
        """A worker that cannot even do this counts as lost, and so is replaced."""
        try:
            await self.call("reset")
        except Exception as error:
            self.channel.close(f"it could not be reset: {error}")
            raise WorkerLostError(str(error)) from error

    async def step(self, batch: Batch) -> Verdict:
        verdict: Verdict = await self.call("step", batch)
        return verdict

    async def features(self, query: FeatureQuery) -> dict[str, Features]:
        features: dict[str, Features] = await self.call("features", query)
        return features

    async def propose(self, call: DraftCall) -> DraftReply:
        reply: DraftReply = await self.call("propose", call)
        return reply

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await self.channel.call(method, *args, timeout=self._timeout)
        except PeerLostError as error:
            raise WorkerLostError(str(error)) from error


class RemoteController:
    """The controller of a Serve application. Ray finds it by name, and again after a restart."""

    def __init__(self, application: str) -> None:
        self._application = application
        self._channel: Channel | None = None

    async def open(self, lease: str) -> None:
        await self.call("open", lease)

    async def update(
        self, lease: str, submit: list[Request], cancel: list[str], events: Sequence[Event]
    ) -> None:
        await self.call("update", lease, submit, cancel, events)

    async def collect(self, lease: str) -> tuple[list[Output], int | None]:
        collected: tuple[list[Output], int | None] = await self.call("collect", lease)
        return collected

    async def status(self) -> Status:
        status: Status = await self.call("status")
        return status

    async def metrics(self) -> Metrics:
        metrics: Metrics = await self.call("metrics")
        return metrics

    async def scale(self, pool: str, replicas: int | None) -> None:
        await self.call("scale", pool, replicas)

    async def drain(self, node: str, drained: bool) -> None:
        await self.call("drain", node, drained)

    async def call(self, method: str, *args: Any) -> Any:
        if self._channel is None or self._channel.failed:
            address = await self._locate()
            if self._channel is None or self._channel.failed:  # another call may have been quicker
                self._channel = Channel(address)
        try:
            return await self._channel.call(method, *args)
        except PeerLostError as error:
            raise ControllerLostError("The controller is restarting.") from error

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    async def _locate(self) -> Address:
        try:
            actor = await asyncio.to_thread(ray.get_actor, self._application, NAMESPACE)
            address: Address = await asyncio.wait_for(actor.address.remote(), _LOCATE_SECONDS)
        except (ValueError, RayActorError, TimeoutError) as error:
            raise ControllerLostError("The controller is starting.") from error
        return address
