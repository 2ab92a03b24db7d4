"""DSpark's two additions to DFlash. Names match the checkpoints'."""

import torch
from torch import Tensor, nn

from workers.drafters.dflash.config import DFlashConfig
from workers.errors import StartupError


class MarkovHead(nn.Module):
    """A low-rank correction of a row's logits, from the token that was chosen before it."""

    def __init__(self, dspark: DFlashConfig) -> None:
        super().__init__()
        rank, width = dspark.setting("markov_rank"), dspark.setting("hidden_size")
        self.markov_w1 = nn.Embedding(dspark.setting("vocab_size"), rank)
        self.markov_w2 = nn.Linear(rank, dspark.draft_vocabulary, bias=False)
        self._type = dspark.setting("markov_head_type", "vanilla")
        if self._type == "gated":
            self.gate_proj = nn.Linear(width + rank, rank)
        elif self._type == "rnn":
            self.joint_proj = nn.Linear(2 * rank + width, 3 * rank)
        elif self._type != "vanilla":
            raise StartupError(
                f"{dspark.checkpoint.name} has the markov_head_type {self._type!r}. "
                "dcut knows vanilla, gated and rnn."
            )

    def forward(
        self, previous: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`previous` is that token's row of `markov_w1`. Returns the correction, and the `state`
        for the next level, which only the type rnn reads."""
        state = torch.zeros_like(previous) if state is None else state
        if self._type == "gated":
            previous = previous * self.gate_proj(torch.cat([hidden, previous], -1)).sigmoid()
        elif self._type == "rnn":
            gate, new, out = self.joint_proj(torch.cat([state, previous, hidden], -1)).chunk(3, -1)
            state, previous = torch.lerp(new.tanh(), state, gate.sigmoid()), out.tanh()
        return self.markov_w2(previous), state


class ConfidenceHead(nn.Module):
    """Predicts the log-odds that a row's token is accepted, if those before it are."""

    def __init__(self, dspark: DFlashConfig) -> None:
        super().__init__()
        self._with_markov = dspark.setting("confidence_head_with_markov", False)
        rank = dspark.setting("markov_rank", 0) * self._with_markov
        self.proj = nn.Linear(dspark.setting("hidden_size") + rank, 1)

    def forward(self, previous: Tensor | None, hidden: Tensor) -> Tensor:
        if self._with_markov and previous is not None:
            hidden = torch.cat([hidden, previous], -1)
        odds: Tensor = self.proj(hidden)[..., 0]
        return odds
