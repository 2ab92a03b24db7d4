"""The drafters `recycling` and `suffix`, shown made-up steps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.protocol.drafter import Origin
from controller.protocol.forest import ANCHOR, Forest
from controller.protocol.observations import TOP_TOKENS, Observation, Observed, Seed
from controller.protocol.requests import Sampling
from workers.checkpoints.checkpoint import Checkpoint
from workers.drafters.protocol import Prompt
from workers.drafters.recycling.drafter import RecyclingDrafter
from workers.drafters.recycling.options import RecyclingOptions
from workers.drafters.recycling.stores import TextIndex
from workers.drafters.registry import resolve_drafter
from workers.errors import StartupError
from workers.kernels.cpu.drafting import text_index


def drafter(replies=False, **options):
    return RecyclingDrafter(RecyclingOptions(**options), replies)


def certain(tokens):
    """Rows in each of which the target is sure of one token."""
    rows = np.zeros((len(tokens), 2 * TOP_TOKENS), np.float32)
    rows[:, 0], rows[:, TOP_TOKENS] = tokens, 1
    return rows


def serve(learner, text, scope="", request="earlier"):
    """Shows it a request whose reply is `text` from the third token on."""
    observed = Observed(request, scope, 0, len(text) - 2, *text[:2], tuple(text[2:]))
    learner.observe("", Observation((observed,), Forest.of_chains([text[2:-1]]), certain(text[2:])))
    learner.release(request)


def prompt(tokens, request="r", scope="", given=None, prediction=(), depth=30, cutoff=0.0):
    origin = Origin(scope, len(tokens) - 1 if given is None else given, tuple(prediction))
    return Prompt(request, np.array(tokens), Sampling(), depth, cutoff, origin=origin)


def draft(learner, tokens, **fields):
    drafts = learner.propose([prompt(tokens, **fields)])
    learner.release("r")
    return drafts


def main_path(drafts):
    return drafts.forest.token[drafts.forest.main_paths(drafts.confidence)].tolist()


def described(drafts):
    return drafts.forest.token.tolist(), drafts.forest.parent.tolist(), drafts.confidence.tolist()


def text(seed, length, vocabulary=5000):
    return np.random.default_rng(seed).integers(10, vocabulary, length).tolist()


def steps_to_write(learner, given, reply, **fields):
    tokens, steps = [*given, reply[0]], 0
    while rest := reply[len(tokens) - len(given) :]:
        forest = learner.propose([prompt(tokens, given=len(given), **fields)]).forest
        right = forest.judge([rest])[1].sum()
        tokens, steps = tokens + rest[: right + 1], steps + 1
    learner.release("r")
    return steps


def test_successors_and_the_requests_own_text_continue_each_others_paths():
    serve(learner := drafter(), [1, 100, 101, 200])
    serve(learner, [1, 202, 300])
    forest = draft(learner, [200, 201, 202, 7, 8, 9, 100], given=0).forest
    assert forest.judge([[101, 200, 201, 202, 300]])[1].sum() == 5


def test_two_tokens_of_context_outweigh_one():
    learner = drafter()
    for context, following in ([1, 5], 50), ([2, 5], 60), ([3, 5], 60):
        serve(learner, [*context, following])
    assert [main_path(draft(learner, [first, 5]))[0] for first in (1, 4)] == [50, 60]


def test_rejected_nodes_teach_it_too():
    """The drafts 20 and 21 were rejected, after a tree of another request's that has no rows."""
    forest = Forest.of([0, 1, 1], [9, 20, 21], [ANCHOR, ANCHOR, 1])
    observed = Observed("earlier", "", 1, 3, 1, 2, (30,))
    (learner := drafter()).observe("", Observation((observed,), forest, certain([30, 40, 41])))
    firsts = [main_path(draft(learner, context))[0] for context in ([1, 2], [2, 20], [20, 21])]
    assert firsts == [30, 40, 41]


def test_it_starts_from_the_seed_and_moves_on_in_each_scope():
    (learner := drafter()).start_from(Seed(np.array([[1, 2], [2, 3]]), certain([3, 4])))
    for _ in range(3):
        serve(learner, [1, 2, 9], scope="a")
    assert main_path(draft(learner, [1, 2], scope="b"))[:2] == [3, 4]
    assert draft(learner, [1, 2], scope="a", depth=1).forest.token.tolist()[:2] == [9, 3]


@settings(deadline=None, max_examples=40)
@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 12), st.sampled_from([0, 0.1]))
def test_trees_are_valid_and_grown_best_first(seed, nodes, depth, cutoff):
    small, large = drafter(True, nodes=nodes), drafter(True, nodes=64)
    asked = [
        prompt(text(seed + i, 1 + 30 * i, 20), str(i), depth=depth, cutoff=cutoff) for i in range(3)
    ]
    for learner in small, large:
        serve(learner, text(seed + 9, 200, 20))
    drafts, more = small.propose(asked), large.propose(asked)
    forest, survival = drafts.forest, drafts.forest.path_products(drafts.confidence)
    assert (
        forest.depth.tolist() == Forest.of(forest.tree, forest.token, forest.parent).depth.tolist()
    )
    assert forest.depth.max(initial=0) <= depth
    assert len(set(zip(forest.siblings(), forest.token, strict=True))) == len(forest)
    assert np.bincount(forest.siblings(), drafts.confidence).max(initial=0) < 1
    for tree in range(3):
        best = np.sort(more.forest.path_products(more.confidence)[more.forest.tree == tree])[::-1]
        np.testing.assert_allclose(survival[forest.tree == tree], best[:nodes])


@settings(deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=150), st.integers(1, 20))
def test_every_match_is_real_and_in_the_text_that_is_kept(tokens, chunk):
    index = TextIndex(64 * 4 * text_index.ROWS)
    for first in range(0, len(tokens), chunk):
        index.append(np.array(tokens[first : first + chunk]))
    context = np.array([*tokens[::-1], *[text_index.END] * 24][:24], np.int32)
    found = np.zeros((2, text_index.MATCHES), np.int64)
    with np.errstate(over="ignore"):  # it runs as Python here
        count = text_index.search(
            text_index.Index(index.array, len(tokens)), context, 1, -99, found
        )
    kept = tokens[-64:]
    assert count or tokens[-1] not in kept[-5:-1]
    assert len(set(found[0, :count])) == count
    for position, length in found[:, :count].T.tolist():
        assert len(tokens) - len(kept) <= position - length < position < len(tokens)
        assert tokens[position - length : position] == tokens[-length:]


def test_only_suffix_follows_an_earlier_reply_where_two_tokens_say_too_little():
    reply = [token for part in text(0, 40) for token in (part, 5, 6)]
    steps = {}
    for replies in False, True:
        serve(learner := drafter(replies), reply)
        steps[replies] = steps_to_write(learner, [1], reply)
    assert 3 * steps[True] < steps[False]


def test_memory_is_bounded_and_the_oldest_text_goes_first():
    learner = drafter(True, history_mib=1)
    for seed in range(100):
        serve(learner, text(seed, 200))
        assert learner.history.size <= 1 << 20
    oldest, newest = (steps_to_write(learner, [1], text(seed, 200)) for seed in (0, 90))
    assert newest < 15 < 150 < oldest


def test_scopes_share_the_memory_and_the_longest_idle_is_dropped():
    learner = drafter(history_mib=1)
    for scope in map(str, range(200)):
        serve(learner, [1, 2, 3], scope)
        serve(learner, [1, 2, 3], "busy")
        assert learner.history.size <= 1 << 20
    known = [len(draft(learner, [1, 2], scope=scope).forest) > 0 for scope in ("0", "199", "busy")]
    assert known == [False, True, True]


def test_a_scope_grows_with_what_it_holds_and_not_with_what_it_serves():
    learner, sizes = drafter(), []
    for _ in range(500):
        serve(learner, text(0, 50))
        sizes.append(learner.history.size)
    assert sizes[-1] == sizes[10]


@pytest.mark.parametrize("replies", [False, True])
def test_one_scope_does_not_change_the_drafts_of_another(replies):
    alone, shared, own = drafter(replies), drafter(replies), text(0, 300, 40)
    for learner in alone, shared:
        learner.start_from(Seed(np.array([own[:2]]), certain([7])))
        serve(learner, own, "ours")
    for seed in range(1, 30):
        serve(shared, text(seed, 3000, 40), "theirs")
    for scope, same in ("ours", True), ("", True), ("theirs", False):
        first, second = (described(draft(each, own[:2], scope=scope)) for each in (alone, shared))
        assert (first == second) == same


@pytest.mark.parametrize("replies", [False, True])
def test_history_can_be_turned_off(replies):
    serve(learner := drafter(replies, history_mib=0), [1, 2, 3, 4, 5])
    assert (len(draft(learner, [1, 2, 3]).forest), learner.history.size) == (0, 0)


LINES = [token for part in text(1, 60) for token in (5, 5, 5, part, 6)]  # alike, as code's are


@pytest.mark.parametrize(
    ("reply", "extra"),
    [
        (LINES, 0),
        ([*LINES[:103], 9, *LINES[104:]], 2),
        ([*LINES[:100], 7, 8, 9, *LINES[100:]], 5),
        ([*LINES[:100], *LINES[200:]], 2),
        ([7, 8, *LINES], 4),
    ],
    ids=["same", "substitution", "insertion", "deletion", "preamble"],
)
def test_a_prediction_finds_its_place_again(reply, extra):
    assert steps_to_write(drafter(), [1, 2], reply, prediction=LINES) <= 10 + extra
    assert steps_to_write(drafter(), [1, 2], reply) > 35


def test_a_prediction_outweighs_the_same_text_in_the_prompt():
    edited = [*LINES[:153], 9, *LINES[154:]]
    assert steps_to_write(drafter(), [*LINES, 1], edited, prediction=edited) == 10


@pytest.mark.parametrize("value", ["recycling:nodes=0", "suffix:nodes=5000"])
def test_a_tree_size_is_checked(target, value):
    with pytest.raises(StartupError, match="'nodes' must be from 1 to 1024"):
        resolve_drafter(value, Checkpoint.find(target))
