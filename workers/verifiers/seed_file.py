"""The Parquet file that stores a model's seed."""

import hashlib
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from controller.protocol.observations import TOP_TOKENS, Seed
from cost_models.parquet import read_parquet, write_parquet
from workers.checkpoints.checkpoint import Checkpoint

FORMAT_VERSION = 1
_METADATA_KEY = b"dcut.seed"


class SeedError(ValueError):
    """A file is not a seed that this release can use for this model."""


class SeedFile:
    def __init__(self, folder: Path, target: Checkpoint, weights: str) -> None:
        """`weights` identifies the model. The name includes the format version, so releases that
        share a folder do not overwrite each other's seeds."""
        digest = hashlib.sha256(weights.encode()).hexdigest()[:12]
        readable = re.sub(r"[^\w.]+", "-", Path(target.name).name)[:100]
        self.path = folder / f"{readable}-{digest}.v{FORMAT_VERSION}.seed"
        self._weights, self._vocabulary = weights, target.config["vocab_size"]

    def save(self, seed: Seed) -> None:
        previous, token = seed.contexts.T.astype(np.int32)
        successors, probabilities = np.hsplit(seed.top_tokens, 2)
        columns = {
            "previous": previous,
            "token": token,
            "successors": _lists(successors.astype(np.int32)),
            "probabilities": _lists(probabilities),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_parquet(self.path, _METADATA_KEY, FORMAT_VERSION, {"weights": self._weights}, columns)

    def load(self) -> Seed:
        return read_seed(self.path, self._weights, self._vocabulary)


def read_seed(path: Path, weights: str, vocabulary: int) -> Seed:
    try:
        stored, header = read_parquet(path, _METADATA_KEY, FORMAT_VERSION, SeedError)
        if header["weights"] != weights:
            raise SeedError(f"{path} is the seed of other weights")
        contexts = np.column_stack([stored[name].to_numpy() for name in ("previous", "token")])
        successors, probabilities = (
            stored[name].combine_chunks().flatten().to_numpy().reshape(len(stored), TOP_TOKENS)
            for name in ("successors", "probabilities")
        )
        in_vocabulary = (successors >= 0) & (successors < vocabulary)
        possible = in_vocabulary & (probabilities >= 0) & (probabilities <= 1)
        top_tokens = np.hstack([successors, probabilities], dtype=np.float32)
        seed = Seed(contexts.astype(np.int64), top_tokens)
    except SeedError:
        raise
    except (pa.ArrowException, OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise SeedError(f"{path} is not a readable seed: {error}") from error
    if not possible.all():
        raise SeedError(f"{path} has a token or a probability that the model cannot give")
    return seed


def _lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
