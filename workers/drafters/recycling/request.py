"""What the drafter knows about one request. It goes when the request does."""

import numpy as np

from controller.protocol.arrays import Ints
from controller.protocol.drafter import Origin
from workers.drafters.recycling.stores import SuccessorTable, TextIndex
from workers.kernels.cpu.drafting.text_index import CONTEXT, END, MAX_LAG, append_and_follow

_TABLE_BYTES = 320 << 10
_UNLIMITED = 1 << 40


class RequestState:
    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.table = SuccessorTable(_TABLE_BYTES)
        self.reply: list[int] = []  # as observed, if replies are kept
        self.text = TextIndex(_UNLIMITED)  # the prediction, the prompt and the reply
        self.starts = 0, 0  # of the prompt and of the reply, in the text
        self.cursor = 0, MAX_LAG  # as `append_and_follow` returns it

    def begin(self, tokens: Ints, origin: Origin) -> None:
        """Indexes the prediction and the prompt, unless it has done so already."""
        if self.text.length:
            return
        prompt, prediction = tokens[: origin.prompt_length], origin.prediction
        # After a copy of the prompt's end, the prediction matches from the reply's first token.
        lead = prompt[-CONTEXT:]
        before = np.concatenate([lead, prediction, [END]]) if prediction else prompt[:0]
        self.text.reserve(len(before) + len(tokens))
        self.text.append(np.concatenate([before, prompt]))
        self.starts = len(before), self.text.length
        if prediction:
            self.cursor = len(lead), 0

    def read(self, tokens: Ints) -> None:
        """Indexes the tokens of the reply that are new."""
        text = self.text
        new = tokens[text.length - self.starts[0] :]
        text.reserve(len(new))
        self.cursor = append_and_follow(text.array, text.length, new, *self.cursor)
        text.length += len(new)
