"""An executor's connection to one replica of a drafter, which may be in the same process."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

from controller.protocol.drafter import DraftCall, DrafterInfo, DraftReply, DraftRequest
from controller.protocol.drafts import Drafts
from controller.protocol.errors import WorkerLostError
from controller.protocol.features import FeatureQuery, Features
from controller.protocol.observations import Observation
from controller.protocol.orders import DraftParams
from controller.protocol.ports import DrafterPort
from controller.protocol.reports import DrafterLoad

logger = logging.getLogger(__name__)

ReadFeatures = Callable[[FeatureQuery], dict[str, Features]]

_STEP_POSITIONS = 64  # of features, always sent; almost no step accepts more tokens than this


class DrafterLink:
    """Its calls never raise. If the drafter fails or is late, the step runs without drafts."""

    def __init__(
        self, replica: str, info: DrafterInfo, port: DrafterPort, features: ReadFeatures,
        clock: Callable[[], float], changed: Callable[[], None],
    ) -> None:  # fmt: skip
        self.info = info
        self.sent: dict[str, int] = {}  # tokens so far, for each request that the replica holds
        self.behind: dict[str, int] = {}  # how many of those it has not processed yet
        self.shared = False  # whether it also holds other verifiers' requests
        self.lost_at = math.inf
        self._features_known: dict[str, int] = {}
        self._port, self._features, self._clock, self._changed = port, features, clock, changed
        self._release: list[str] = []
        self._observations: list[Observation] = []
        self._unanswered = 0
        self._load = self._reported = DrafterLoad(replica, 0, False, 0, 0.0)

    @property
    def live(self) -> bool:
        return self.lost_at == math.inf and not self._load.stalled

    def pin(self, request: str) -> None:
        self.sent[request] = 0
        self._load = self._load._replace(new_requests=self._load.new_requests + 1)

    def propose(self, requests: list[DraftRequest], params: DraftParams) -> Awaitable[DraftReply]:
        """Sends the call now, with the target features that the drafter lacks."""
        started = self._clock()
        features = self._features(self._query(requests)) if self.info.features else {}
        reading = self._clock() - started
        # A timeout cannot help if a drafter hangs in the verifier's own process.
        timeout = None if self.info.beside else params.timeout
        call = DraftCall((), tuple(requests), features, params.overlapped)
        return self._call(call, timeout, reading)

    def observe(self, observation: Observation) -> None:
        """It goes with the next call, or else at the next `flush`."""
        self._observations.append(observation)

    def release(self, request: str) -> None:
        """The replica is told at the next `flush`."""
        if self.sent.pop(request, None) is not None:
            self.behind.pop(request, None)
            self._features_known.pop(request, None)
            self._release.append(request)

    def flush(self) -> DrafterLoad | None:
        """Sends the observations and the releases, and returns its load if that has changed."""
        if (self._release or self._observations) and self.lost_at == math.inf:
            self._call(DraftCall(release=tuple(self._release)))
        self._release, self._observations = [], []
        if (load := self._load) == self._reported:
            return None
        self._load = self._reported = load._replace(new_requests=0, busy_seconds=0.0)
        return load

    def close(self) -> None:
        """The replica frees all that it holds for this link."""
        self._port.close()

    def _query(self, requests: list[DraftRequest]) -> FeatureQuery:
        """The features to send. A long backlog of them is spread over several calls."""
        positions, allowance = {}, requests[0].catch_up
        for request in requests:
            known = self._features_known.get(request.id, 0)
            count = request.start + len(request.tokens) - 1 - known  # up to the anchor
            if count > _STEP_POSITIONS:
                count = min(count, _STEP_POSITIONS + allowance)
                allowance -= count - _STEP_POSITIONS
            positions[request.id] = range(known, known + count)
        same_device = self.info.beside is not None and self.info.asynchronous
        return FeatureQuery(self.info.features, positions, in_place=same_device)

    def _call(
        self, call: DraftCall, timeout: float | None = None, reading: float = 0.0
    ) -> asyncio.Future[DraftReply]:
        """`reading` is the seconds spent reading the call's features, which count as transfer."""
        self._unanswered += 1
        if self._observations:
            call, self._observations = call._replace(observations=tuple(self._observations)), []
        sent = self._port.propose(call)
        answer: asyncio.Future[DraftReply] = sent.get_loop().create_future()
        if sent.done():  # it ran in this process
            self._on_reply(call, reading, answer, sent)
            return answer
        sent.add_done_callback(partial(self._on_reply, call, reading, answer))
        if timeout is not None:
            alarm = sent.get_loop().call_later(timeout, self._on_timeout, answer, sent, timeout)
            answer.add_done_callback(lambda _: alarm.cancel())
        return answer

    def _on_reply(
        self, call: DraftCall, reading: float, answer: asyncio.Future[DraftReply],
        sent: asyncio.Future[DraftReply],
    ) -> None:  # fmt: skip
        self._unanswered -= 1
        reply = DraftReply(Drafts.none(), self._load.requests, 0.0)
        try:
            reply = sent.result()
        except (WorkerLostError, asyncio.CancelledError):
            self.lost_at = self._clock()
        except Exception:
            logger.exception("Drafter %s failed; this step goes on without it", self.info.name)
            for request in call.requests:  # it has dropped them, so send everything again
                if request.id in self.sent:
                    self.sent[request.id] = self._features_known[request.id] = 0
        else:
            self._record_progress(call, reply)
        ahead = bool(call.requests and call.requests[0].prefix)  # such a call only fills idle time
        replica, _, stalled, new_requests, busy = self._load
        stalled, busy = stalled and self._unanswered > 0, busy + reply.seconds * (not ahead)
        self._load = DrafterLoad(replica, reply.requests, stalled, new_requests, busy)
        if answer.done() or not call.requests:  # no step is waiting, so none would report the load
            self._changed()
        if not answer.done():
            answer.set_result(reply._replace(transfer_seconds=reply.transfer_seconds + reading))

    def _record_progress(self, call: DraftCall, reply: DraftReply) -> None:
        """Ignores requests that were released while the call was under way."""
        sent, self.shared = self.sent, reply.shared
        for request in call.requests if self.behind else ():
            self.behind.pop(request.id, None)
        self.behind |= {name: lag for name, lag in reply.behind.items() if name in sent}
        self._features_known |= {n: at for n, at in reply.features_known.items() if n in sent}

    def _on_timeout(
        self, answer: asyncio.Future[DraftReply], sent: asyncio.Future[DraftReply], waited: float
    ) -> None:
        """A reply that came in time, while a model blocked the event loop, is not late."""
        if not (answer.done() or sent.done()):
            answer.set_result(DraftReply(Drafts.none(), self._load.requests, waited))
            self._load = self._load._replace(stalled=True)
            for request in list(self.sent):
                self.release(request)
