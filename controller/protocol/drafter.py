"""Messages between an executor and a drafter: a call, and its reply."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from controller.protocol.drafts import Drafts
from controller.protocol.features import Features
from controller.protocol.observations import Observation
from controller.protocol.requests import Sampling, Tokens

MAX_CATCH_UP = 2048  # tokens in a draft call, so that a long prompt holds up no step for long


@dataclass(frozen=True)
class DrafterInfo:
    name: str
    node_type: str
    draft_length: int  # the depth that it drafts to unless the operator sets one
    sequential: bool = False  # whether each level of a tree takes a forward pass
    device: Hashable = None  # equal for workers that share a device
    windowed: bool = False  # whether it can attend to a window of a request's tokens
    drafts_ahead: bool = False  # whether it can draft after tokens that the target has not seen
    features: tuple[str, ...] = ()  # the names of the target features that it reads
    asynchronous: bool = False  # whether the host is free while its device works
    learns: bool = False  # whether it is to be sent an `Observation` of every step
    address: Hashable = None  # where executors reach it
    beside: str | None = None  # the verifier in whose process it runs, and which alone can use it


class Origin(NamedTuple):
    """What a drafter is told once about a request, with its first tokens."""

    scope: str = ""  # as in `Observed`
    prompt_length: int = 0
    prediction: Tokens = ()


class DraftRequest(NamedTuple):
    id: str
    start: int  # position of tokens[0]; the drafter has been sent everything before it
    tokens: Tokens  # ends with the anchor
    sampling: Sampling
    depth: int
    cutoff: float  # nodes with a lower survival are unlikely to be verified
    catch_up: int = MAX_CATCH_UP  # the most tokens of all requests' backlogs to read in this call
    window: int = 0  # the latest tokens to attend to; 0 for all
    prefix: Tokens = ()  # guessed tokens to draft after; a request may come once for each guess
    draws: bool = False  # whether to draw tokens from a q, for rejection sampling
    origin: Origin | None = None  # if `start` is 0, and the drafter learns


class DraftCall(NamedTuple):
    release: tuple[str, ...] = ()
    requests: tuple[DraftRequest, ...] = ()
    features: Mapping[str, Features] = {}  # by request, those that the drafter lacks
    overlapped: bool = False  # whether the caller has another cohort to work on meanwhile
    observations: tuple[Observation, ...] = ()  # they come before the releases and the requests


class DraftReply(NamedTuple):
    drafts: Drafts
    requests: int  # how many of the caller's it still holds
    seconds: float
    queue_seconds: float = 0.0  # spent waiting behind other calls
    transfer_seconds: float = 0.0  # spent reading the features, and on the network
    device_seconds: float = 0.0  # the part of `seconds` in which the host was free
    behind: Mapping[str, int] = {}  # by request, tokens to process before it can draft
    features_known: Mapping[str, int] = {}  # by request, the first position that it lacks
    shared: bool = False  # whether it also holds other callers' requests

    @property
    def round_trip_seconds(self) -> float:
        return self.seconds + self.queue_seconds + self.transfer_seconds
