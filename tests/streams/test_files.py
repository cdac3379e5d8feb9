import bz2
import csv
import datetime as dt
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from tfmcache.errors import InputError
from tfmcache.streams.files import StreamFile, load_arrays, load_table
from tfmcache.streams.table import ReadOptions
from tfmcache.streams.values import RowEncoder

SHARED = Path(__file__).parents[3] / "shared"
NAMES = ["a_day", "b_price", "c_city", "class"]
ROWS = [
    [
        dt.date(2024, 1, 5) + dt.timedelta(3 * i),
        410.25 * i - 700,
        ["Zürich", "New York, NY", "Oslo"][i % 3],
        y,
    ]
    for i, y in enumerate(["up", "up", "down", "none"] * 3)
]


def as_text(rows=ROWS, names=NAMES, day=str, price=str, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerows([*filter(None, [names]), *([day(d), price(p), *rest] for d, p, *rest in rows)])
    return text.getvalue()


def zipped(data, names=("table.csv",)):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


def european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


CLEAN = as_text()
AMOUNTS = "a;y\n" + "".join(f"1;{i / 7}\n" for i in range(30))
ARFF_HEADER = """% A comment
@RELATION generators.Example -i 1
@attribute\ta_day\tdate "dd/MM/yyyy"
@attribute 'b_price' integer % not really
@attribute c_city{Oslo,'New York, NY',Zürich}
@attribute class {none,down,up,}
@data

"""
JSON_LINES = "".join(json.dumps(dict(zip(NAMES, row, strict=True)), default=str) + "\n" for row in ROWS)
LIBSVM = "# made by hand\n+1 qid:4 1:0.5 3:2 # first\n\n-1\t2:1e-3  3:1 \r\n1.0\n"
FORMS = {
    "windows": "\ufeff" + as_text(lineterminator="\r\n"),
    "old mac": as_text(lineterminator="\r"),
    "tabs": as_text(delimiter="\t"),
    "pipes": as_text(delimiter="|"),
    "spaces": as_text(delimiter=" "),
    "quoted": as_text(quoting=csv.QUOTE_ALL),
    "single quotes": as_text(quoting=csv.QUOTE_ALL, quotechar="'"),
    "single quotes where needed": as_text(names=None, quotechar="'"),
    "semicolons end lines": as_text(lineterminator=";\n"),
    "commas end lines": as_text(delimiter="\t", lineterminator=",\r\n"),
    "aligned": as_text(delimiter=" ").replace(" ", "   "),
    "a tab too many": as_text(delimiter="\t").replace("\tOslo", "\t\tOslo", 1),
    "json lines": JSON_LINES,
    "json lines, gzip": gzip.compress(JSON_LINES.replace("\n", "\r\n\n").encode()),
    "arff with tabs": ARFF_HEADER.replace("none,down,up,", "none down up")
    + as_text(names=None, day="{:%d/%m/%Y}".format, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC),
    "padded": as_text(delimiter=";").replace(";", " ; "),
    "decimal commas": as_text(delimiter=";", price=lambda p: str(p).replace(".", ",")),
    "decimal commas, no header": as_text(names=None, delimiter=";", price=european),
    "thousands": as_text(price="{:,}".format),
    "units": as_text(price="{} kg".format),
    "day first": as_text(day="{:%d/%m/%Y}".format),
    "month first": as_text(day="{:%m/%d/%y}".format),
    "month names": as_text(day="{:%d %b %Y}".format),
    "separate accents": CLEAN.replace("ü", "u\u0308", 1).replace("New York", "New\xa0York", 1),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Prices, by day\nExported,2024-05-01,,\n\n" + CLEAN,
    "title, no header": "Prices\n" + as_text(names=None),
    "separator hint": "sep=;\n" + as_text(delimiter=";"),
    "underlined header": CLEAN.replace("\n", "\n---,-,-,--\n", 1),
    "totals": CLEAN + "Total,18676.5,,\n",
    "no header": as_text(names=None),
    "numbers for names": as_text(names=range(4)),
    "pandas index": pd.DataFrame(ROWS, columns=NAMES).to_csv(),
    "R row names": pd.DataFrame(ROWS, columns=NAMES).to_csv(index_label=False),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN),
    "arff": ARFF_HEADER + as_text(names=None, day="{:%d/%m/%Y}".format, lineterminator=",\n"),
    "parquet": pd.DataFrame(ROWS, columns=NAMES, index=[*"abcdefghijkl"]).to_parquet(),
    "parquet, named index": pd.DataFrame(ROWS, columns=NAMES).set_index("a_day").to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    """Content to (rows, label names, notes)."""

    def read(content, **options):
        path, notes = tmp_path / "table", []
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        stream = StreamFile(path, ReadOptions(**options), notes.append)
        chunks = list(stream)
        labels = [value for _, y in chunks for value in y.tolist()]
        if stream.task == "classification":
            labels = [stream.labels[code] if code >= 0 else None for code in labels]
        return [row.tolist() for x, _ in chunks for row in x], labels, " | ".join(notes)

    return read


@pytest.mark.parametrize("form", ["clean", *FORMS])
def test_every_form_gives_what_the_row_encoder_gives(read, form):
    encoder = RowEncoder()
    x, labels, _ = read(FORMS.get(form, CLEAN))
    assert x == [encoder.learn(dict(zip(NAMES, row[:3], strict=False))).tolist() for row in ROWS]
    assert labels == [row[3] for row in ROWS]


@pytest.mark.parametrize(
    "form", [f for f in FORMS if "header" not in f and "needed" not in f and "for names" not in f]
)
def test_a_numeric_target_is_read_like_any_number(read, form):
    assert read(FORMS[form], target="b_price", task="regression")[1] == [row[1] for row in ROWS]


@pytest.mark.parametrize(
    ("values", "task", "is_number"),
    [
        (range(100), None, False),
        (range(101), None, True),
        (range(3), "regression", True),
        (np.arange(20) / 2, None, False),
        (np.arange(30) / 7, None, True),
        (np.arange(30) / 7, "classification", False),
    ],
)
@pytest.mark.parametrize("line", ["1,{}", '{{"a": 1, "y": {}}}', "{} 1:1"])
def test_whatever_can_be_classes_is_unless_told(read, line, values, task, is_number):
    rows = [values[0]] * 300 + list(values)
    _, y, notes = read("\n".join(map(line.format, rows)), task=task)
    assert y == rows if is_number else isinstance(y[-1], str)
    assert ("--task regression" in notes) == (not task and not is_number)


def test_a_blank_is_no_target(read):
    y = read("a;y\n1;1.234,5\n2;\n3;NA\n4;-2\n", task="regression")[1]
    assert_array_equal(y, [1234.5, np.nan, np.nan, -2])


@pytest.mark.parametrize(
    ("form", "note"),
    [("title", "above line 4"), ("totals", "line 14"), ("no header", "line 1"), ("R row names", "row names")],
)
def test_guesses_are_reported(read, form, note):
    assert note in read(FORMS[form])[2]
    assert read(CLEAN)[2] == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a\n1\n2\n", "fewer than two columns"),
        ("a,a,y\n1,2,u\n", "two columns are named 'a'"),
        ("a,b,y\n1,2,u\n\n1,u\n1,2,u\n", "line 4 has 2 cells"),
        ('a,b,y\n1,"two\nlines",u\n1,2,3,u\n1,x,u\n1,x,u\n', "line 4 has 4 cells"),
        ('a,b,y\n1,x,u\n1,"x,u\n1,x,u\n', "line 3: a quote"),
        ("a,b,y\nkg,,\n1,2,u\n3,4,u\n5,6,u\n", "lines 1 and 2"),
        (CLEAN + CLEAN, "line 14 repeats the header"),
        ('a,y\n"1,234",u\n"2,345",u\n', "line 2: '1,234' .* --decimal"),
        ("a,y\n1.5,u\n(2.5),u\n", r"line 3: '\(2.5\)'"),
        ("a;y\n1,5;u\n2,5;u\n3.5;u\n", "line 4: '3.5'"),
        ("a,y\n01/02/2024,u\n01/03/2024,u\n", "line 2: .* day or the month first"),
        ("a,y\n30/01/2024,u\n31/01/2024,u\nsoon,u\n", "line 4: 'soon'"),
        ("a,y\n" + "".join(f"1,id{i}\n" for i in range(200)), "line 102: .* more than 100"),
        *[(f"{AMOUNTS}1;{bad}\n", "line 32: '.*' in the target") for bad in ("high", "-inf", "2024-01-01")],
        (AMOUNTS + "1;(2.5)\n", "line 32: .* not written like"),
        (pd.DataFrame({"a": 1, "y": [*np.arange(30) / 7, np.inf]}).to_parquet(), "row 31: 'inf'"),
        (",".join(map("x{}".format, range(1002))) + "\n" + "1," * 1001 + "1\n", "1,001 feature columns"),
        ("a\tb\ty\nd\tc\td\n\t\tclass\nx\t1\tu\n", "Orange"),
        ("a\tb\ty\nx z\tcontinuous\tu v\nmeta\t\tclass\nx\t1\tu\n", "Orange"),
        ("a\ty\ndiscrete\tdiscrete\n\t\nx\tu\n", "Orange"),
        ("a\tb\ty\n" + "Oslo\t1\tu\nSan Jose\t1\tu\n" * 3 + "New York\tu\n", "line 8 has 2 cells"),
        (JSON_LINES + '{"a_day": ', "line 13 is not JSON Lines"),
        ('[{"a": 1, "y": 2}]', "line 1 is not JSON Lines"),
        ('{\n  "a": 1\n}', "line 1 is not JSON Lines"),
        ('{"a": [1], "y": 2}', "'a' holds a list"),
        ('{"a": 1, "a": 2, "y": 2}', "a key is repeated"),
        (
            "".join(f'{{"k{i}": {{"a":1,"b":1,"c":1,"d":1,"e":1,"f":1}}, "y": 2}}\n' for i in range(200)),
            "1,200 feature columns",
        ),
        (LIBSVM + "1 2:x\n", "line 6 is not valid libsvm"),
        ("1,2 1:0.5\n3 1:2\n", "line 1 is not valid libsvm"),
        ("1 |f width:0.5\n0 |f width:2\n", "line 1 is not valid libsvm"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (FORMS["gzip"][:-30], "cut short"),
        (FORMS["parquet"][:-30], "cut short"),
        (zipped(CLEAN, ["a.xml", "b.xml"]), "workbook"),
        (pd.DataFrame({"a": [[1]], "y": [1]}).to_parquet(), "'a' is nested"),
        (ARFF_HEADER + "01/01/2024,1,Oslo,up\n01/01/2024,1,Paris,up\n", "Paris .* line 10"),
        (ARFF_HEADER + "01/01/2024,'5%d',Oslo\n", "line 9"),
        (ARFF_HEADER + "01/01/2024,many,Oslo,up\n", "line 9"),
        (ARFF_HEADER + "2024-01-01,1,Oslo,up\n", "line 9: '2024-01-01'"),
        ("@relation r\n@attribute a {" + "a," * 60 + "b' c}\n@data\n", "line 2"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert read('a,y\n"1,234",u\n', decimal=",")[0] == [[1.234]]
    assert read('a,y\n"1,234",u\n', decimal=".")[0] == [[1234]]
    assert read("a,y\n01/02/2024,u\n", date_format="%d/%m/%Y")[0][0][3] == 32
    assert read("a,y\n7,u\n007,u\n(7),u\n7,u\n", text=["a"])[0] == [[0], [1], [2], [0]]
    assert read("a,b,y\nkg,m,-\n1,2,u\n", header=2)[0] == [[1, 2]]
    assert read("1:u\n2:v\n", separator=":", header=0)[:2] == ([[1], [2]], ["u", "v"])
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == read(CLEAN)


def test_the_target_can_be_any_column(read):
    assert read("Kind,a\nu,1\nv,2\n", target="kind")[:2] == ([[1], [2]], ["u", "v"])
    with pytest.raises(InputError, match="did you mean 'class'"):
        read(CLEAN, target="clas")


def test_a_table_of_text_alone_keeps_its_rows(read):
    body = "red,big,u\nred,small,v\nblue,big,u\nblue,small,v\n"
    assert (
        read("colour,size,y\n" + body)[:2] == read(body)[:2] == ([[0, 0], [0, 1], [1, 0], [1, 1]], [*"uvuv"])
    )


def test_addresses_are_categories(read):
    x, _, notes = read("a,b,y\n192.168.100.200,1.234,u\n10.0.0.1,2.345,u\n")
    assert (x, notes) == ([[0, 1.234], [1, 2.345]], "")


def test_rows_without_a_label_are_kept_and_teach_nothing(read):
    x, labels, _ = read("a,n,y\nred,1,1\nblue,2,\nblue,3,?\ngreen,4,1.0\n")
    assert (x, labels) == ([[0, 1], [1, 2], [1, 3], [1, 4]], ["1", None, None, "1"])


def test_labels_that_look_alike_are_reported(read):
    _, labels, notes = read("a,y\n1,up\n2,UP\n")
    assert labels == ["up", "UP"] and "line 3" in notes


def test_late_surprises_are_not_retyped(read):
    x, _, notes = read("a,y\n" + "1,u\n" * 9000 + "1.5,u\nNA,u\nbroken,u\n")
    assert_array_equal(x[-3:-1], [[1.5], [np.nan]])
    assert_array_equal(x[-1], [np.nan, 0])
    assert "line 9004" in notes and "'broken'" in notes


def test_sparse_arff_rows_default_to_zero_and_the_first_class(read):
    header = "@relation r\n@attribute a real\n@attribute b real\n@attribute y {u,v}\n@data\n"
    x, labels, _ = read(header + "{1 5}\n1,?,v\n{0 2, 2 ?}\n")
    assert_array_equal(x, [[0, 5], [1, np.nan], [2, 0]])
    assert labels == ["u", "v", None]


def test_a_declared_arff_value_is_never_missing(read):
    header = "@relation r\n@attribute a {none,NA,-}\n@attribute y {NA,v}\n@data\n"
    x, labels, _ = read(header + "none,NA\nNA v\n-,?\n?,v\nnone,v\n")
    assert_array_equal(x, [[0], [1], [2], [np.nan], [0]])
    assert labels == ["NA", "v", None, "v", "v"]


def test_json_keys_may_come_late_or_not_at_all(read):
    records = [{"m": 1, "y": True}, {"y": False, "m": "low"}, {"a": {"b": 2}, "y": None}]
    records += [{"m": 3, "y": True}] * 9000 + [{"y": False, "c": 4, "a": {"b": 5}}]
    x, labels, _ = read("\n".join(map(json.dumps, records)))
    assert x[0] == [1] and labels[:3] == ["true", "false", None]
    assert_array_equal(x[-2], [3, np.nan, np.nan])
    assert_array_equal(x[-1], [np.nan, np.nan, 5, 4])


def test_what_libsvm_leaves_out_is_zero(read, tmp_path):
    assert read(LIBSVM)[:2] == ([[0.5, 0, 2], [0, 0.001, 1], [0, 0, 0]], ["+1", "-1", "+1"])
    (path := tmp_path / "late").write_bytes(bz2.compress(b"0 0:1\n" * 300 + b"1 7:2\n"))
    assert load_arrays(path).x.tolist() == [[1, 0]] * 300 + [[0, 2]]


@pytest.mark.parametrize("plain_rows", [3, 300])
def test_quotes_in_unquoted_tsv_are_text(tmp_path, plain_rows):
    texts = ["fine"] * plain_rows + [
        '"Good" they said',
        '"opens',
        "between",
        'closes"',
        '"never closed',
        "end",
    ]
    (path := tmp_path / "table").write_text("text\tn\ty\n" + "".join(f"{text}\t1\tu\n" for text in texts))
    assert load_table(path)[0]["text"] == texts


@pytest.mark.parametrize("rows", [30, 300])
@pytest.mark.parametrize("gap", ["\t\t", "   ", " \t\t"])
def test_blanks_typed_by_hand_separate_numbers(read, gap, rows):
    assert read("1.5\t2\t0\n" * rows + f"3{gap}4\t1\n")[0] == [[1.5, 2]] * rows + [[3, 4]]
    assert read("1.5\t2\tu\n" * rows + f"3\t4{gap}v\n")[1][-1] == "v"


def test_spaces_may_stand_for_a_tab_in_every_line(read):
    assert read("1.5 2\tu\n3.5 -4\tv\n")[0] == [[1.5, 2], [3.5, -4]]
    assert read("mass kg\ty\n1.5 kg\tu\n3.5 kg\tv\n")[0] == [[1.5], [3.5]]


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("header", [["id", "text", "y"], None])
def test_free_text_reaches_the_encoder_whole(tmp_path, monkeypatch, separator, header):
    monkeypatch.setattr("tfmcache.streams.table.batch_rows", lambda width: 256)
    texts = [f"It's no. {i}, \"really\";\n\nsee 'you' at {i}:30" for i in range(513)]
    texts[5::110] = ["42", "1,000", "12,5", "(3)", "31/01/2024"]
    texts[-1] = "2,500"
    rows = [[f"user{i}", text, "uv"[i % 2]] for i, text in enumerate(texts)]
    with (path := tmp_path / "table").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([*filter(None, [header]), *rows])
    assert [*load_table(path)[0].values()] == [[row[0] for row in rows], texts]


def test_a_backslash_may_escape_a_quote(tmp_path):
    (path := tmp_path / "table").write_text('text,y\n"a \\"big\\", red one",u\nC:\\new,v\n')
    assert load_table(path)[0]["text"] == ['a "big", red one', "C:\\new"]


def test_a_rare_class_in_the_first_row_is_no_header(read):
    body = "".join(f"{i / 8},{i % 7},common\n" for i in range(50))
    assert read("0.5,9,rare\n" + body)[1] == ["rare"] + ["common"] * 50
    assert read("2019,2020,kind\n" + body)[1] == read("a,7,kind\n" + body)[1] == ["common"] * 50


def test_text_columns_can_be_named_in_any_format(read):
    assert read('{"id": 70, "y": 1}\n{"id": 5, "y": 1}\n', text=["id"])[0] == [[0], [1]]


@pytest.mark.parametrize("form", ["clean", "gzip", "arff", "json lines"])
def test_standard_input(read, monkeypatch, form):
    content = FORMS.get(form, CLEAN)
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(content if form == "gzip" else content.encode())))
    monkeypatch.setattr("sys.stdin", stdin)
    assert load_arrays("-").x.tolist() == read(CLEAN)[0]
    assert not stdin.closed


def test_load_arrays_pads_late_columns_and_stops_at_the_limit(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a,y\n1,u\n2,v\nlow,u\n3,v\n4,v\n")
    x, y = load_arrays(path, limit=4)
    assert_array_equal(x, [[1, np.nan], [2, np.nan], [np.nan, 0], [3, np.nan]])
    assert y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "line", ["row{0},{1},{2}", '{{"id": "row{0}", "a": {1}, "y": {2}}}', "{2} 1:{0} 2:{1}"]
)
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, line):
    monkeypatch.setattr("tfmcache.streams.records.batch_rows", lambda width: 256)
    monkeypatch.setattr("tfmcache.streams.table.batch_rows", lambda width: 256)
    monkeypatch.setattr("tfmcache.streams.files.TASK_ROWS", 256)
    peaks = []
    for rows in (2000, 8000):
        path = tmp_path / f"{rows}.csv"
        path.write_text("".join(line.format(i, i / 7, i % 2) + "\n" for i in range(rows)))
        load_arrays(path, limit=1)  # Imports do not count.
        tracemalloc.start()
        assert sum(len(y) for _, y in StreamFile(path)) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.skipif(not (SHARED / "files").exists(), reason="the public sample files are not here")
@pytest.mark.parametrize(
    ("name", "target", "rows", "classes"),
    [
        ("elecNorm_prefix.arff", None, 4227, 2),
        ("hypothyroid_prefix.arff", None, 3513, 4),
        ("InstancesTest.arff", "NominalAtt1", 21, 2),
        ("adult_prefix.csv", None, 2380, 2),
        ("ozone_eighthr_prefix.data", None, 875, 2),
        ("occupancy_datatest.txt", "Occupancy", 2665, 2),
    ],
)
def test_public_files(name, target, rows, classes):
    x, y = load_arrays(SHARED / "files" / name, target)
    assert (len(x), y.min(), y.max() + 1) == (rows, 0, classes)
