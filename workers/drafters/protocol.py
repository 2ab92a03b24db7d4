"""The interface that a drafter implements."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from controller.protocol.arrays import Ints
from controller.protocol.drafter import MAX_CATCH_UP, Origin
from controller.protocol.drafts import Drafts
from controller.protocol.features import Features
from controller.protocol.observations import Observation, Seed
from controller.protocol.requests import Sampling


class Prompt(NamedTuple):
    """A request to draft for. Except for the `guessed` tokens, its tokens are append-only."""

    id: str
    tokens: Ints  # ends with the anchor
    sampling: Sampling
    depth: int  # at least 1
    cutoff: float  # nodes with a lower survival are unlikely to be verified
    features: Features | None = None  # starting at the position that `features_known` returned
    catch_up: int = MAX_CATCH_UP  # limit on backlog tokens to process in this call, all prompts
    window: int = 0  # how many recent tokens to attend to, plus the attention sink; 0 for all
    guessed: int = 0  # how many of the last `tokens` the target has not accepted yet
    draws: bool = False  # whether to draw tokens from a q, for rejection sampling
    origin: Origin | None = None  # for a drafter that learns, in a request's first prompt


class Launched(NamedTuple):
    """Drafts that a device is still working on."""

    wait: Callable[[], None]  # waits for the device; thread-safe
    result: Callable[[], tuple[Drafts, float]]  # the drafts, and the device time in seconds


def finished(drafts: Drafts | Launched) -> Drafts:
    return drafts.result()[0] if isinstance(drafts, Launched) else drafts


class Drafter(Protocol):
    """A drafter's state may be dropped, so it must be able to draft for an unknown request."""

    node_type: str
    draft_length: int  # the depth to draft to, unless the operator sets one
    sequential: bool = False  # whether each level of a tree takes a forward pass
    windowed: bool = False  # whether it supports `Prompt.window`
    asynchronous: bool = False  # whether `submit` returns while its device works
    learns: bool = False  # whether it implements `observe` and `start_from`
    features: tuple[str, ...] = ()  # the names of the target features that it reads

    def allocate(self, size: int) -> bytearray | memoryview:
        """Returns the memory in which to receive `size` bytes of features. Thread-safe."""
        return bytearray(size)

    def features_known(self, request: str) -> int:
        """Returns for how many of the request's positions the drafter has the target features."""
        return 0

    def behind(self, prompt: Prompt) -> int:
        """Returns how many tokens the drafter must still process before it can draft for the
        prompt. Call it after `propose`."""
        return 0

    def propose(self, prompts: Sequence[Prompt]) -> Drafts:
        """Returns one tree for each prompt. A tree may be empty."""

    def submit(self, prompts: Sequence[Prompt]) -> Drafts | Launched:
        """Like `propose`, but may return before the device has finished. The caller may submit one
        more batch before it takes the result."""
        return self.propose(prompts)

    def observe(self, caller: str, observation: Observation) -> None:
        """Learns from a verified step. A request's id is `caller` plus its observed id."""
        return

    def start_from(self, seed: Seed) -> None:
        """Takes the rows to draft from where it has observed nothing yet."""
        return

    def release(self, request: str) -> None:
        """Frees the request's state, if there is any."""
        return
