"""Bags of words and one-hot rows run past the limit on columns, and other rows keep their columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from river import feature_extraction, preprocessing

from tfmcache import StreamClassifier
from tfmcache.errors import InputError
from tfmcache.streams.values import RowEncoder


def documents(count, words=12):
    """A third of the words are of the label's topic, and a third never recur."""
    random = np.random.default_rng(0)
    for y in random.integers(2, size=count).tolist():
        ranges = [(100 * y, 100 * y + 100), (200, 300), (300, 10**9)]
        yield [f"w{n}" for span in ranges for n in random.integers(*span, words // 3)], y


def width_after(rows):
    encoder = RowEncoder(may_be_sparse=True)
    for row in rows:
        encoder.learn(row)
    return encoder.width


@pytest.mark.parametrize(
    ("transformer", "form"),
    [
        (feature_extraction.BagOfWords, " ".join),
        (feature_extraction.TFIDF, " ".join),
        (preprocessing.OneHotEncoder, lambda words: {"word": words}),
    ],
)
def test_a_pipeline_learns_from_thousands_of_keys(transformer, form):
    model, hits = transformer() | (classifier := StreamClassifier()), []
    for words, y in documents(500):
        hits.append(model.predict_one(form(words)) == y)
        model.learn_one(form(words), y)
    assert np.mean(hits[-100:]) > 0.93 and classifier._pool[0].encoder.width <= 64


def test_a_sparse_stream_resumes_and_takes_frames():
    model, rows = StreamClassifier(), [(dict.fromkeys(words, 1), y) for words, y in documents(260)]
    for x, y in rows[:20]:
        model.learn_one(x, y)
    twin, frame = pickle.loads(pickle.dumps(model)), pd.DataFrame([x for x, _ in rows[20:]])
    twin.learn_many(frame, [y for _, y in rows[20:]])
    for x, y in rows[20:]:
        model.learn_one(x, y)
    for x, _ in rows[:5]:
        assert twin.predict_proba_one(x) == pytest.approx(model.predict_proba_one(x), abs=1e-4)


def test_a_measurement_that_joins_a_sparse_stream_gets_a_column():
    bags = [dict.fromkeys(words, 1) for words, _ in documents(40)]
    priced = [bag | {"price": 0.1 * row} for row, bag in enumerate(bags[20:])]
    assert width_after(bags[:20] + priced) == width_after(bags) + 1


def test_other_rows_keep_their_columns_and_their_limit():
    random = np.random.default_rng(0)
    assert width_after({(kind, n): random.random() for n in range(10)} for kind in range(30)) == 300
    assert width_after(dict.fromkeys(range(count), 1) for count in range(200)) == 199
    for values in (random.random(1001), random.integers(3, size=1001), np.ones(1001)):
        with pytest.raises(InputError, match="1,001 columns"):
            width_after([dict(enumerate(values))])


def test_no_sparse_row_meets_the_limit():
    random = np.random.default_rng(0)
    assert width_after([{f"w{n}": 1 + 50 // n for n in range(1, 1500)}]) == 0
    assert width_after({(row, n): random.random() for n in range(10)} for row in range(120)) == 1000
