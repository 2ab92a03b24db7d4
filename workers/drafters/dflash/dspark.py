"""Grows DSpark's trees. The block is computed once, and each node corrects its level's logits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from controller.protocol.arrays import Ints
from controller.protocol.drafts import Drafts
from workers.drafters.dflash.network import Network
from workers.drafters.heads import beam
from workers.drafters.heads.beam import Frontier, Prediction
from workers.drafters.protocol import Prompt

if TYPE_CHECKING:
    from workers.kernels.gpu.drafting import Prompts


def predict(
    network: Network, hidden: Tensor, logits: Tensor, tokens: Tensor, state: Tensor | None
) -> tuple[Prediction, Tensor]:
    """`hidden` and `logits` are the block's at the level after `tokens`. Also returns the Markov
    head's state."""
    previous, onward = None, hidden[..., :1]
    if markov := network.markov_head:
        previous = markov.markov_w1(tokens)
        correction, onward = markov(previous, hidden, state)
        logits = logits + correction * network.logit_scale
    acceptance = network.confidence_head(previous, hidden) if network.confidence_head else None
    return Prediction.of(logits, network.tokens, acceptance), onward


def grow_on_host(
    network: Network, hidden: Tensor, logits: Tensor, anchors: Tensor, prompts: Sequence[Prompt],
    trees: Ints, width: int,
) -> Drafts:  # fmt: skip
    first, state = predict(network, hidden[:, 0], logits[:, 0], anchors, None)

    def below(frontier: Frontier) -> Prediction:
        nonlocal state
        at, tokens = (frontier.prompt, frontier.depth), torch.as_tensor(frontier.token)
        prediction, state = predict(network, hidden[at], logits[at], tokens, state[frontier.parent])
        return prediction

    return beam.grow(first, below, prompts, trees, width, hidden.shape[1])


def grow_on_device(
    network: Network,
    hidden: Tensor,
    logits: Tensor,
    anchors: Tensor,
    prompts: "Prompts",
    width: int,
) -> tuple[Tensor, Tensor]:
    """Returns the arguments of `device_beam.to_drafts`. A CUDA graph can capture it."""
    from workers.drafters.heads.device_beam import choose  # a CPU does not need Triton

    tokens, survival, state, levels = anchors[:, None], None, None, []
    for at in range(hidden.shape[1]):
        own = (part[:, at, None].expand(-1, tokens.shape[1], -1) for part in (hidden, logits))
        prediction, state = predict(network, next(own), next(own), tokens, state)
        level = choose(prediction, survival, prompts._replace(level=prompts.level + at), width)
        levels.append(level)
        tokens, survival = level.token, level.survival
        state = state.take_along_dim(level.parent[..., None], 1)
    nodes, q = (torch.stack(part, 1) for part in zip(*levels, strict=True))
    return nodes, q
