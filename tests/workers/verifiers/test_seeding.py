import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from controller.protocol.verifier import Batch
from tests.support import tiny
from workers import startup
from workers.checkpoints.checkpoint import Checkpoint
from workers.options import RuntimeOptions
from workers.verifiers import seeding

OPTIONS = RuntimeOptions(threads=1, kv_cache_memory_bytes=1 << 20)


@pytest.fixture(scope="module")
def verifier(target):
    return startup.load_verifier(target, OPTIONS, ["recycling"])


@pytest.fixture(autouse=True)
def small_seeds(monkeypatch):
    monkeypatch.setattr(seeding, "MAX_ROWS", 200)
    monkeypatch.setattr(seeding, "_FIRST_SECONDS", 60)


def load(verifier, target, folder):
    return startup.load_seed(verifier, target, ["recycling"], folder)


def test_a_seed_holds_the_models_own_distributions(target):
    """With a cache for one request, the rows are one reply's."""
    options = RuntimeOptions(threads=1, kv_cache_memory_bytes=40_000, max_num_batched_tokens=1)
    verifier = startup.load_verifier(target, options, ["recycling"])
    seed = seeding.generate(verifier, Checkpoint.find(target), 60, lambda _: None)
    tokens = seed.contexts[:20, 1].tolist()
    assert seed.contexts[:20, 0].tolist() == [-1, *tokens[:-1]]
    with torch.no_grad():
        chances, top = tiny.reference(target)(torch.tensor([tokens])).logits[0].softmax(-1).topk(8)
    np.testing.assert_allclose(seed.top_tokens[:20], torch.cat([top, chances], 1), atol=1e-4)
    assert verifier.step(Batch()).free_tokens == verifier.cache_tokens


def test_it_is_made_once_and_can_be_enlarged(verifier, target, tmp_path, monkeypatch):
    assert startup.load_seed(verifier, target, ["lookup"], tmp_path) is None
    first = load(verifier, target, tmp_path)
    monkeypatch.setattr(seeding, "MAX_ROWS", 400)
    np.testing.assert_equal(load(verifier, target, tmp_path), first)
    seeding.extend_seed(verifier, Checkpoint.find(target), tmp_path, 60, lambda _: None)
    larger, rows = load(verifier, target, tmp_path).contexts, len(first.contexts)
    assert 200 <= rows < 400 <= len(larger)
    assert larger[:rows].tolist() == first.contexts.tolist()
    assert larger[rows:][:100].tolist() != first.contexts[:100].tolist()


def with_header(**changes):
    def rewrite(path):
        table = pq.read_table(path)
        header = json.loads(table.schema.metadata[b"dcut.seed"]) | changes
        pq.write_table(table.replace_schema_metadata({"dcut.seed": json.dumps(header)}), path)

    return rewrite


def with_foreign_token(path):
    table = pq.read_table(path)
    pq.write_table(table.set_column(2, "successors", [[[tiny.VOCABULARY] * 8] * len(table)]), path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "is not a readable seed"),
        (with_header(version=2), "has format version 2"),
        (with_header(weights="others"), "is the seed of other weights"),
        (with_foreign_token, "that the model cannot give"),
    ],
)
def test_a_bad_seed_is_replaced(verifier, target, tmp_path, caplog, damage, message):
    first = load(verifier, target, tmp_path)
    damage(*tmp_path.glob("*.seed"))
    np.testing.assert_allclose(load(verifier, target, tmp_path).top_tokens, first.top_tokens, 1e-4)
    assert message in caplog.text


def test_a_folder_that_cannot_be_written_still_gives_a_seed(verifier, target, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert len(load(verifier, target, tmp_path / "file/seeds").contexts) >= 200
    assert "The drafter's seed cannot be kept in" in caplog.text
