"""What the long memory adds, and that it is the same on every path."""

import pickle

import numpy as np
import pytest

import priors
from priors.hardships import Hardships
from tfmcache import StreamClassifier, StreamPool
from tfmcache.limits import TOKEN_SLOTS
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.fast_weights import LEARNER, FastWeights
from tfmcache.models.long_memory.links import Classes
from tfmcache.models.long_memory.memory import LongMemory
from tfmcache.serving.replay import Replay
from tfmcache.streams.tokens import value_tokens
from tfmcache.streams.values import RowEncoder
from tfmcache.training import batches, losses
from tfmcache.training.config import load_config
from tfmcache.training.module import Pretraining


def replayed(rows, labels, **options):
    """From raw values, as a file is."""
    encoder, columns = RowEncoder(), {name: [row[name] for row in rows] for name in rows[0]}
    (x,) = encoder.learn_columns(columns, np.ones(len(rows), bool))
    replay = Replay(**options)
    return replay, replay.feed(x, np.array(labels), encoder.column_tokens(columns, len(rows)))


def messages(count, seed=0):
    """Each class favours half of the words, and most users favour a class."""
    random = np.random.default_rng(seed)
    labels = [0, 1, *random.integers(2, size=count - 2).tolist()]
    rows = []
    for label in labels:
        words = 2 * random.integers(150, size=6) + (label + (random.random(6) < 0.2)) % 2
        user = 2 * random.integers(200) + (label + (random.random() < 0.1)) % 2
        rows.append(
            {"text": " ".join(f"w{word}" for word in words), "user": f"u{user}", "n": random.normal()}
        )
    return rows, labels


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first.keys() - {"scores", "doubt"}:  # those two follow the answers, and feed no learning
        np.testing.assert_array_equal(first[name], second[name], name)


def test_live_replay_and_pool_hold_the_same_memory_to_the_bit():
    rows, labels = messages(700)
    replay, expected = replayed(rows, labels)
    pool, answers = StreamPool(), np.zeros_like(expected)
    for name in "ab":
        pool.open(name)
    for number, (row, label) in enumerate(zip(rows, labels, strict=True)):
        if number == 300:  # between two refreshes
            pool = pickle.loads(pickle.dumps(pool))
        answer, _ = pool.predict(["a", "b"], [row, {"n": number}])
        answers[number, : len(answer)] = list(answer.values())
        pool.learn(["a", "b"], [row, {"n": number}], [label, number % 3])
    assert replay.memory.learner.weights.steps > 0
    assert_same(pool["a"].cache.memory.arrays(), replay.memory.arrays())
    np.testing.assert_allclose(answers, expected, atol=1e-4)


def test_learning_leaves_the_earlier_memory_whole(drawn):
    x, y = drawn(512)
    early, *_ = LongMemory(LongMemoryConfig(), 4096).advance(x[:300], None, y[:300], 3)
    before = {name: array.copy() for name, array in early.arrays().items()}
    early.advance(x[300:], None, y[300:], 3)
    assert_same(early.arrays(), before)


def test_the_written_out_gradients_are_those_of_the_loss():
    random, weights = np.random.default_rng(0), FastWeights()
    weights.make_room(5, 3, LongMemoryConfig(width=4, code_width=2))
    weights.codes = random.normal(size=(2, 4, 2))
    for name in ("first", "second", "output", "linear"):
        setattr(weights, name, random.normal(size=getattr(weights, name).shape))
    inputs, added, blocks = random.normal(size=(12, 5)), random.normal(size=(12, 3)), np.arange(12) // 3
    y = random.integers(3, size=12)

    def loss(name):
        def entropy(logits):
            return (np.log(np.exp(logits).sum(1)) - logits[np.arange(12), y]).mean()

        linear = inputs @ weights.linear[LEARNER, 1:] + weights.linear[LEARNER, 0] + added
        output, codes = weights.output[LEARNER], weights.codes[LEARNER]
        outputs = np.tensordot(weights.hidden(inputs, LEARNER)[1], output[1:], 1) + output[0]
        coded = np.einsum("rc,rck->rk", codes[blocks], outputs[:, :-1])
        jumps = np.sqrt(np.square(np.diff(codes, axis=0)).sum(1) + 1e-3).sum() / len(codes)
        deep = (
            entropy(coded + linear) + Classes.timeless_weight * entropy(outputs[:, -1] + linear) + 0.3 * jumps
        )
        return entropy(linear) if name == "linear" else deep

    gradients = {
        name: 0 * getattr(weights, name)[0] for name in ("first", "second", "output", "linear", "codes")
    }
    weights.gradients(inputs, added, blocks, y, 0.3, Classes(), gradients)
    for name, gradient in gradients.items():
        values = getattr(weights, name)[LEARNER]
        direction, before = random.normal(size=values.shape), loss(name)
        values += 1e-6 * direction
        assert (loss(name) - before) / 1e-6 == pytest.approx(gradient.ravel() @ direction.ravel(), abs=1e-3)


@pytest.mark.parametrize("feature", ["text", "user"])
def test_words_and_identifiers_are_learned(feature):
    rows, labels = messages(3000)
    _, answers = replayed([{feature: row[feature]} for row in rows], labels)
    assert (answers.argmax(1) == labels)[2000:].mean() > 0.82


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("Win a PRIZE!", "no prize", 1),
        ("call 0845", "or 0901", 1),  # the number's shape
        ("red,cotton", "blue/cotton", 1),
        ("मुफ़्त इनाम", "कोई इनाम नहीं", 1),
        ("免费奖品", "没有奖品", 3),  # two characters and their pair
        ("user-17", "user-18", 0),
    ],
)
def test_texts_share_the_tokens_of_their_words(first, second, shared):
    assert len(set(value_tokens(first, 0)) & set(value_tokens(second, 0))) == shared
    assert not set(value_tokens(first, 0)) & set(value_tokens(first, 1))


def test_a_concept_that_left_the_window_is_recalled():
    random = np.random.default_rng(0)
    x, concept = random.integers(6, size=(7400, 3)), np.repeat([0, 1, 0], [4500, 2500, 400])
    y = random.integers(2, size=(2, 6, 6, 6))[concept, *x.T]
    recalled, forgotten = ((Replay(budget=b).feed(x, y).argmax(1) == y)[-350:].mean() for b in (None, 2048))
    assert recalled > 0.9 and recalled > forgotten + 0.15


def test_a_table_sorted_by_class_keeps_its_first_classes():
    random, y = np.random.default_rng(0), np.repeat([0, 1, 2], 2200)
    centres, replay = 3 * random.normal(size=(3, 5)), Replay()
    replay.feed(centres[y] + random.normal(size=(len(y), 5)), y)
    stream = replay.live(fast=False)
    assert [stream.predict(centre).argmax() for centre in centres] == [0, 1, 2]


@pytest.mark.parametrize("budget", [16, None])
def test_a_class_that_was_learned_never_gets_probability_zero(budget):
    y = np.zeros(2300, int)
    y[1], y[2::2] = 1, 2
    answers = Replay(budget=budget).feed(np.random.default_rng(0).normal(size=(len(y), 2)), y)
    assert answers[2:, 1].min() > 0 and answers[-100:, 1].max() < 0.05


def test_a_budget_within_the_window_stores_nothing_more(drawn):
    replay = Replay(budget=2048)
    replay.feed(*drawn(300))
    assert replay.memory.nbytes < 200


def test_the_store_and_the_tallies_stay_bounded_and_keep_what_is_frequent():
    config, rows = LongMemoryConfig(tally_megabytes=0.01, store_megabytes=0.02), 6400
    frequent = 7 * TOKEN_SLOTS
    tokens = [[(100 + row) * TOKEN_SLOTS if row % 50 else frequent] for row in range(rows)]
    x, y = np.zeros((rows, 1)), np.arange(rows) % 2
    for budget, held in [(1000, 1000), (65_536, 20_000 // 7)]:
        learner = LongMemory(config, budget).advance(x, tokens, y, 2)[0].learner
        assert len(learner.store.y) == held
        assert learner.tallies.tokens.nbytes + learner.tallies.counts.nbytes <= 10_000
        assert frequent in learner.tallies.tokens


@pytest.mark.parametrize("present", ["yes", 1])
def test_being_absent_is_information(present):
    bought = np.random.default_rng(0).random((700, 20)) < 0.25
    labels = (bought[:, :3].any(1)).astype(int).tolist()

    model, hits = StreamClassifier(), []
    for basket, label in zip(bought, labels, strict=True):
        row = dict.fromkeys(np.flatnonzero(basket).tolist(), present)
        hits.append(model.predict_one(row) == label)
        model.learn_one(row, label)
    assert np.mean(hits[200:]) > 0.95


def test_relearning_keeps_what_lies_beyond_the_window(tmp_path):
    rows, labels = messages(2600)
    model = StreamClassifier()
    for row, label in zip(rows, labels, strict=True):
        model.learn_one(row, label)
    model.save(tmp_path / "stream")
    moved = StreamClassifier.load(tmp_path / "stream", "untrained", relearn=True, budget=30_000)
    memory = moved._pool[0].cache.memory
    assert memory.written == len(rows)
    fresh, truth = messages(200, seed=1)
    assert np.mean([moved.predict_one(row) == label for row, label in zip(fresh, truth, strict=True)]) > 0.8


def test_the_prior_draws_rare_classes_identifiers_and_sorted_tables():
    def sample(**shares):
        return priors.sample(24, 1500, 4, 2, seed=0, drifts=["stationary"], hardships=Hardships(**shares))

    def rarest(y):
        return y.float().mean(1).sub(0.5).abs().median()

    def changes(y):
        return (y.diff() != 0).float().mean(1).median()

    assert rarest(sample().y) < 0.3 < 0.42 < rarest(sample(rare=1).y)
    assert changes(sample(in_turn=1).y) < 0.05 < 0.2 < changes(sample().y)
    x = sample(identifiers=1).x
    assert ((x == x.round()).all(1) & (x.amax(1) > 30)).any(1).all()


def test_training_from_the_default_keeps_its_long_memory_and_can_freeze_the_rest():
    keys = ["init=default", "window=128", "rows=128", "batch=2", "prior.longest=1024", "prior.max_columns=4"]
    for extra in (["prior.sorted_share=1", "prior.delay_share=0"], ["prior.delay_share=1"]):
        config = load_config([*keys, *extra, "prior.memory_share=1", "prior.max_classes=2", "frozen=[heads]"])
        module = Pretraining(config)
        batch = batches.draw_batch(config, module.model, [1])
        logits, y = batches.predict_batch(module.model, batch)
        assert batch.recalled[:, -1, 0, :8].sum() > 0 and (batch.what_ifs or batch.gap)
        losses.loss_and_score(logits, y)[0].mean().backward()
        assert module.model.mixer.gates.weight.grad.abs().sum() > 0
        assert all(parameter.grad is None for parameter in module.model.heads.parameters())
