import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from numba import njit

from controller.protocol.features import FeatureQuery, Features
from controller.protocol.requests import Request, Sampling
from controller.protocol.verifier import Batch
from tests.support import tiny
from tests.support.forests import path
from workers import startup
from workers.checkpoints.checkpoint import Checkpoint
from workers.checkpoints.weights import StoredTensor, find_embedding, map_tensor
from workers.drafters.lookup import LookupDrafter
from workers.drafters.protocol import Prompt
from workers.drafters.registry import resolve_drafter
from workers.drafters.retrieval.drafter import RetrievalDrafter
from workers.drafters.retrieval.options import SKETCH, SKETCH_WIDTH, RetrievalOptions
from workers.errors import StartupError
from workers.kernels.cpu.drafting.vectors import widened
from workers.options import RuntimeOptions

# Token 1 was followed by 2 3, and later by 4 5. The context now is like that of the first time.
TEXT = [10, 1, 2, 3, 11, 1, 4, 5, 6, 7, 12, 1]

# Token 21 resembles token 1, and all others are unrelated.
EMBEDDINGS = np.eye(32, dtype=np.float32)
EMBEDDINGS[21] = EMBEDDINGS[1]


def draft(text=TEXT, depth=2, **switches):
    options = RetrievalOptions(**{"copies": 1, "branches": 3} | switches)
    sketches = np.eye(len(text) - 1, SKETCH_WIDTH, dtype=np.float32)
    sketches[-1] = sketches[0]
    top = np.zeros((len(text) - 1, 6), np.float32)
    top[1] = 2, 6, 30, 0.5, 0.3, 0.1
    features = Features.of(0, {SKETCH: sketches, options.top_tokens: top})
    prompt = Prompt("r", np.array(text), Sampling(), depth, 0.0, features)
    forest = RetrievalDrafter(options, EMBEDDINGS).propose([prompt]).forest
    return {tuple(forest.token[path(forest, node)].tolist()) for node in range(len(forest))}


COPY, BRANCHES, SUCCESSOR = {(2,), (2, 3)}, {(6,), (30,)}, {(6, 7)}


@pytest.mark.parametrize(
    ("switches", "paths"),
    [
        ({}, COPY | BRANCHES | SUCCESSOR),
        ({"depth": 1}, {(2,)} | BRANCHES),
        ({"successors": False}, COPY | BRANCHES),
        ({"branches": 0}, COPY),
        ({"branches": 0, "copies": 2}, COPY | {(4,), (4, 5)}),
        ({"copies": 0, "successors": False}, {(2,)} | BRANCHES),
        ({"rerank": False}, {(4,), (4, 5)}),
        ({"exact": False, "successors": False}, {(2,)} | BRANCHES),
    ],
)
def test_each_part_of_the_tree(switches, paths):
    assert draft(**switches) == paths


def test_a_similar_token_gives_branches_but_no_copy():
    text = [*TEXT[:-1], 21]
    assert draft(text, successors=False) == {(2,)} | BRANCHES
    assert draft(text, semantic=False) == draft(text, threshold=1.1) == set()
    assert draft([*TEXT[:-1], 22]) == set()


def test_a_token_without_an_embedding_is_refused():
    with pytest.raises(IndexError, match="no row in the embedding"):
        draft([*TEXT[:-1], len(EMBEDDINGS)])


def random_prompt(seed, length, features, depth=30, cutoff=0.0):
    """The first tokens of the seed's text, with the features of a range of positions, or none."""
    random = np.random.default_rng(seed)
    tokens = random.integers(12, size=400)
    sketches = random.normal(0, SKETCH_WIDTH**-0.5, (400, SKETCH_WIDTH)).astype(np.float16)
    likeliest = random.random((400, len(EMBEDDINGS))).argsort()[:, :8]
    top = np.hstack([likeliest, random.dirichlet(np.ones(8), 400)]).astype(np.float32)
    columns = {SKETCH: sketches[features], RetrievalOptions().top_tokens: top[features]}
    given = Features.of(features.start, columns) if features else None
    return Prompt(str(seed), tokens[:length], Sampling(), depth, cutoff, given)


def nodes(drafts):
    forest = drafts.forest
    links = forest.tree, forest.token, forest.parent, forest.depth
    return np.column_stack([*links, drafts.confidence, drafts.signals]).tolist()


def retrieval():
    return RetrievalDrafter(RetrievalOptions(), EMBEDDINGS)


@pytest.mark.parametrize("build", [retrieval, LookupDrafter])
def test_a_ragged_batch_gives_each_request_the_tree_that_it_gets_alone(build):
    prompts = [
        random_prompt(0, 1, range(0)),
        random_prompt(1, 300, range(299)),
        random_prompt(2, 1, range(0)),
        random_prompt(3, 1, range(0)),
        random_prompt(4, 40, range(39), depth=1),
        random_prompt(5, 90, range(0), depth=4),
        random_prompt(6, 200, range(120), cutoff=0.2),
    ]
    batch = build().propose(prompts)
    assert set(batch.forest.tree) == {1, 4, 5, 6}
    for tree, prompt in enumerate(prompts):
        assert nodes(batch.of_trees(tree, tree + 1)) == nodes(build().propose([prompt]))


def test_features_that_come_in_steps_give_the_same_tree():
    drafter = retrieval()
    for length in range(10, 400, 30):
        step = random_prompt(0, length, range(drafter.features_known("0"), length - 1))
        whole = random_prompt(0, length, range(length - 1))
        assert nodes(drafter.propose([step])) == nodes(retrieval().propose([whole]))


def test_a_released_request_holds_no_memory():
    drafter, prompt = retrieval(), random_prompt(0, 400, range(399))
    sketches = prompt.features.read(SKETCH).nbytes
    tracemalloc.start()
    try:
        drafter.propose([prompt])
        held, _ = tracemalloc.get_traced_memory()
        drafter.release(prompt.id)
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sketches < held - left < 2 * sketches


@pytest.mark.parametrize("name", ["retrieval", "lookup"])
def test_a_spec_imports_neither_numba_nor_torch(target, name):
    script = (
        "import sys\n"
        "from workers.checkpoints.checkpoint import Checkpoint\n"
        "from workers.drafters.registry import resolve_drafter\n"
        f"resolve_drafter({name!r}, Checkpoint.find({target!r}))\n"
        "assert not {'numba', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("in_prompt", [False, True])
def test_the_verifier_keeps_the_targets_own_features(target, in_prompt):
    options = RetrievalOptions(prompt_branches=in_prompt)
    runtime = RuntimeOptions(threads=1, kv_cache_memory_bytes=1 << 20)
    verifier = startup.load_verifier(target, runtime, [f"retrieval:prompt-branches={in_prompt}"])
    prompt = tiny.prompt(0, 40)
    verifier.step(Batch(admit=(Request("r", prompt, 99),), prefill={"r": 25}))
    verifier.step(Batch(prefill={"r": 25}))
    for _ in range(5):
        verifier.step(Batch(decode=("r",)))
    query = FeatureQuery((SKETCH, options.top_tokens), {"r": range(99), "unknown": range(9)})
    [(sketches, top)] = (
        map(found.read, query.names) for found in verifier.features(query).values()
    )

    with torch.no_grad():
        text = torch.tensor([prompt + tiny.greedy(target, prompt, 5)])
        output = tiny.reference(target)(text, output_hidden_states=True)
    states = torch.nn.functional.normalize(output.hidden_states[2][0]).numpy()
    sketches = sketches.astype(np.float32)
    assert sketches @ sketches.T == pytest.approx(states @ states.T, abs=0.01)
    chances, tokens = output.logits[0].softmax(-1).topk(8)
    wanted = torch.cat([tokens, chances], dim=1).numpy()
    wanted[: 0 if in_prompt else 39] = 0
    assert top == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embeddings_are_read_from_the_file(tiny_model, dtype):
    folder = tiny_model("llama", stored_as=dtype)
    matrix = map_tensor(find_embedding(Checkpoint.find(folder)))
    wanted = tiny.reference(folder).get_input_embeddings().weight[[3, 380]]
    read = njit(widened)
    assert np.array_equal([read(matrix[3]), read(matrix[380])], wanted.detach())


def test_an_embedding_in_another_format_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"F8_E4M3 tensor.*--drafter lookup"):
        map_tensor(StoredTensor(tmp_path / "model.safetensors", "F8_E4M3", (4, 4), 8, 16))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("retrieval:brunches=2", "no option 'brunches'. Its options are exact"),
        ("retrieval:rerank=maybe", "'rerank' must be on or off"),
        ("retrieval:branches=-1", "'branches' must be a whole number"),
        ("lookup:rerank=on", "It has none"),
    ],
)
def test_a_bad_option_is_named(target, value, message):
    with pytest.raises(StartupError, match=message):
        resolve_drafter(value, Checkpoint.find(target))
