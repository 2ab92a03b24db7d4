"""What a drafter that learns is shown: the target's likeliest tokens after each row that it ran."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.protocol.arrays import Ints
from controller.protocol.forest import Forest
from controller.protocol.requests import Tokens

TOP_TOKENS = 8  # for each row

TopTokens = NDArray[np.float32]
"""[rows, 2 * TOP_TOKENS] the likeliest next tokens, best first, and then their probabilities."""


class Observed(NamedTuple):
    """One request's part in a step."""

    id: str
    scope: str  # only requests with the same scope may be drafted for from this one
    tree: int  # in the step's drafts
    rows: int  # its anchor, and then the first nodes of its tree
    previous: int  # the token before the anchor
    anchor: int
    emitted: Tokens


class Observation(NamedTuple):
    """One step, with its rejected nodes."""

    requests: tuple[Observed, ...]
    drafts: Forest
    top_tokens: TopTokens  # the requests' rows, one request after another


class Seed(NamedTuple):
    """Rows of the target's own generations. They hold no user's text."""

    contexts: Ints  # [rows, 2] the token before the row's, and the row's
    top_tokens: TopTokens
