"""Streams by name."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import load_stream
from tfmcache.evaluation.metrics import score

FILES = Path(__file__).parents[3] / "shared" / "streams"
# rows, columns, No-Change and Majority; the last two are quoted from the paper's Table 9
PAPER = {
    "agr_a": (30_000, 9, 0.647, 0.632),
    "sea_g": (100_000, 3, 0.561, 0.673),
    "rbf_m": (100_000, 10, 0.260, 0.343),
    "tree_r": (60_000, 10, 0.505, 0.523),
    "electricity": (45_312, 8, 0.853, 0.575),
    "noaa": (18_159, 8, 0.680, 0.686),
}


def figures(stream):
    scores = score(stream.y, np.zeros((len(stream.y), 0)))
    return *stream.x.shape, scores["no_change"], scores["majority"]


@pytest.mark.skipif(not shutil.which("java"), reason="CapyMOA needs Java")
@pytest.mark.parametrize("name", ["agr_a", "sea_g", "rbf_m", "tree_r"])
def test_generated_streams_give_the_papers_baselines(name):
    pytest.importorskip("capymoa")
    assert figures(load_stream(name)) == pytest.approx(PAPER[name], abs=5e-4)


@pytest.mark.skipif(not FILES.is_dir(), reason="the stream files are not distributed")
@pytest.mark.parametrize("name", ["electricity", "noaa"])
def test_real_streams_give_the_papers_baselines(name):
    assert figures(load_stream(name, FILES)) == pytest.approx(PAPER[name], abs=5e-4)


@pytest.mark.parametrize("name", ["val_lattice", "val_species"])
def test_the_suite_has_a_hundred_classes(name):
    assert load_stream(name).y.max() == 99


def test_the_suite_has_a_rare_class_and_concepts_that_return_on_new_rows():
    assert load_stream("val_rare").y.mean() == pytest.approx(0.01)
    stream = load_stream("val_returning")
    assert len(np.unique(stream.x, axis=0)) == 30_000 and len(set(np.diff(stream.drifts))) == 8


def test_identifiers_stay_text_in_raw_rows_and_carry_the_label():
    stream = load_stream("val_ratings")
    rows = pd.DataFrame(x | {"y": y} for x, y in stream.rows())
    assert rows.user.str.startswith("u").all() and rows.user.nunique() > 4000
    earlier = rows.groupby("user").y.shift()
    assert earlier.corr(rows.y) > 0.05


def test_any_file_in_the_folder_is_a_stream(tmp_path):
    (tmp_path / "mine.csv").write_text("a,b,class\n1,2,7\n3,4,2\n5,6,7\n7,8,2\n")
    stream = load_stream("mine", tmp_path, limit=3)
    assert stream.x.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert stream.y.tolist() == [0, 1, 0]


def test_a_files_rows_keep_their_names_and_text(tmp_path):
    (tmp_path / "mine.csv").write_text("size,note,class\n1.5,call me now,spam\n2.5,see you,ham\n")
    rows = [({"size": 1.5, "note": "call me now"}, 0), ({"size": 2.5, "note": "see you"}, 1)]
    assert list(load_stream("mine", tmp_path).rows()) == rows


def test_a_missing_stream_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=r"rialto\.csv.*USP"):
        load_stream("rialto", tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        load_stream("sine", tmp_path / "absent")


def test_shuffling_keeps_rows_in_their_block_with_their_label():
    stream = load_stream("sine", limit=1050)
    shuffled = stream.shuffled(100, seed=1)
    position = {value: row for row, value in enumerate(stream.x[:, 0])}
    origin = np.array([position[value] for value in shuffled.x[:, 0]])
    assert sorted(origin) == list(range(1050)) != origin.tolist()
    assert (origin // 100 == np.arange(1050) // 100).all()
    assert len(set(zip(shuffled.y, stream.y[origin], strict=True))) == 2  # the same classes, maybe renumbered
    assert stream.drifts == (1000,)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "a,class\n1,x\n2,\n3,y\n", "row 2 of mine has no label"),
        ("electricity", "a,b,class\n1,0.5,x\n2,0.7,y\n", "column 1 of electricity"),
        ("tree_r", "a,class\n1,x\n2,y\n", "column 1 of tree_r"),
    ],
)
def test_a_file_that_is_not_the_stream_is_refused(tmp_path, name, text, message):
    (tmp_path / f"{name}.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_stream(name, tmp_path)
