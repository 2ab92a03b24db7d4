"""Resolves a `--drafter` value, `NAME` or `NAME:key=value,...`, to its spec."""

from collections.abc import Callable

from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.dflash.config import is_dflash
from workers.drafters.dflash.spec import DFlashSpec
from workers.drafters.lookup import LookupSpec
from workers.drafters.recycling.spec import RecyclingSpec, SuffixSpec
from workers.drafters.retrieval.spec import RetrievalSpec
from workers.drafters.small_model.spec import SmallModelSpec
from workers.drafters.specs import DrafterSpec
from workers.errors import StartupError

BUILT_IN: dict[str, Callable[[Checkpoint, str], DrafterSpec]] = {
    "recycling": RecyclingSpec,
    "suffix": SuffixSpec,
    "retrieval": RetrievalSpec,
    "lookup": LookupSpec,
}


def split_drafter(value: str) -> tuple[str, str]:
    """Splits a `--drafter` value into the name and the options."""
    name, colon, options = value.rpartition(":")
    return (name, options) if colon and "/" not in options else (value, "")


def resolve_drafter(value: str, target: Checkpoint) -> DrafterSpec:
    """Returns the spec of a built-in drafter, a Hub model or a local folder."""
    name, options = split_drafter(value)
    if name in BUILT_IN:
        return BUILT_IN[name](target, options)
    try:
        checkpoint = Checkpoint.find(name)
    except StartupError as error:
        raise StartupError(f"{error} The built-in drafters are: {', '.join(BUILT_IN)}.") from error
    return (DFlashSpec if is_dflash(checkpoint) else SmallModelSpec)(target, checkpoint, options)
