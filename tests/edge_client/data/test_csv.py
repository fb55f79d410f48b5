import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedbus_core.errors import DeviceError
from fedbus_core.onnx.plan import ExampleSpec
from fedbus_core.settings.data import DataSettings
from fedbus_edge_client.data.source import DataSource

CLASSES = ExampleSpec(shape=(2,), dtype="float32", target="class", outputs=(2,))
VALUES = ExampleSpec(shape=(2,), dtype="float32", target="values", outputs=(1,))
CLEAN = "oil_temp,rpm,state\n21.5,1450,ok\n-3.25,980,fault\n0.125,1200,ok\n"
X, Y = [[21.5, 1450], [-3.25, 980], [0.125, 1200]], [0, 1, 0]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read(folder, content, spec=CLASSES, **settings):
    path = folder / "log.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    usual = {"target": "state", "features": ["oil_temp", "rpm"], "classes": ["ok", "fault"]}
    dataset = DataSource(path, DataSettings(**usual | settings, holdout=0), spec).load()
    x, y = dataset.train.take(np.arange(len(dataset.train))).values()
    return x.tolist(), y.tolist(), dataset.skipped_rows


@pytest.fixture(params=[1, 40, 2**17])
def any_batch(request, monkeypatch):
    monkeypatch.setattr("fedbus_edge_client.data.formats.text.BLOCK", request.param)
    monkeypatch.setattr("fedbus_edge_client.data.formats.text.LARGEST_BLOCK", request.param)


SPELLINGS = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no last line end": CLEAN.rstrip(),
    "case and spaces": CLEAN.replace("oil_temp,rpm", " Oil Temp ,RPM ").replace(",ok", ", OK "),
    "title": "Pump 3, north hall, exported today, by the logger\n\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "header by savetxt": "# " + CLEAN,
    "empty rows": CLEAN.replace("ok\n", "ok\n\n,,\n  \n"),
    "comment": CLEAN.replace("fault\n", "fault\n# restarted\n"),
    "header repeated": CLEAN.replace("fault\n", "fault\noil_temp,rpm,state\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "other order and a timestamp": "time,state,rpm,oil_temp\n10:00,ok,1450,21.5\n"
    "10:01,fault,980,-3.25\n10:02,ok,1200,0.125\n",
    "summary rows": "time,oil_temp,rpm,state\n10:00,21.5,1450,ok\n10:01,-3.25,980,fault\n"
    "Subtotal,18.25,2430,\n10:02,0.125,1200,ok\nTotal,18.375,3630,ok",
    "total among words": "phase,oil_temp,rpm,state\nleft,21.5,1450,ok\nright,-3.25,980,fault\n"
    "total,0.125,1200,ok\n",
    "period after a label": CLEAN.replace("fault", "Fault."),
    "note over two lines": 'oil_temp,rpm,state,note\n21.5,1450,ok,"a,\n1,2,ok,b"\n'
    "-3.25,980,fault,\n0.125,1200,ok\n",
    "Latin-1 in an unused column": CLEAN.replace("\n", ",\xb0C\n").encode("latin-1"),
    "thousands": CLEAN.replace("1450", '"1,450"').replace("1200", "1 200"),
    "German thousands": SEMICOLONS.replace("1450", "1.450").replace("1200", "1.200,0"),
    "quoted decimal commas": 'oil_temp,rpm,state\n"21,5",1450,ok\n"-3,25",980,fault\n'
    '"0,125",1200,ok\n',
    "minus as brackets": CLEAN.replace("-3.25", "(3.25)"),
    "minus behind": CLEAN.replace("-3.25", "3.25-"),
    "typeset minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_file_as_people_save_it_reads_like_a_clean_one(tmp_path, any_batch, name):
    assert read(tmp_path, SPELLINGS[name]) == (X, Y, 0)


def test_rows_with_empty_cells_are_counted(tmp_path, any_batch):
    more = ",5,ok\n1.5,NaN,ok\n1.5,n/a,ok\n1.5,5,\n1.5,inf,ok\n1.5,1e99,ok\n1.5\n"
    assert read(tmp_path, CLEAN + more) == (X, Y, 7)


def test_line_that_is_still_being_written_waits(tmp_path):
    for cut in range(len(line := "17.25,1100,fault")):
        assert read(tmp_path, CLEAN + line[:cut]) == (X, Y, 0)


def test_half_written_number_is_not_taken_for_a_smaller_one(tmp_path):
    text = "oil_temp,rpm,state\n1,2,31.25\n3,4,47.50\n5,6,52.75"
    for cut in range(1, 8):
        assert read(tmp_path, text[:-cut], VALUES, classes=None)[1] == [[31.25], [47.5]]
    assert read(tmp_path, text, VALUES, classes=None)[1] == [[31.25], [47.5], [52.75]]


def test_half_written_label_is_not_taken_for_a_shorter_one(tmp_path):
    text = "oil_temp,rpm,state\n1,2,12\n3,4,1"
    assert read(tmp_path, text, classes=["1", "12"])[1] == [1]


def test_labels_keep_their_commas_and_points(tmp_path, any_batch):
    text = SEMICOLONS.replace("ok", "1,5 bar").replace("fault", "1.5 bar")
    assert read(tmp_path, text, classes=["1,5 bar", "1.5 bar"]) == (X, Y, 0)


HEADER = "oil_temp,rpm,state\n"
FAULTS = [
    (HEADER + "1.5,fast,ok\n", "bad_number", "line 2, column 'rpm'"),
    (HEADER + "1.5,900 W,ok\n1.5,1.1 kW,ok\n", "mixed_units", "'W' and 'kW'"),
    (HEADER + "1.5,2,leak\n", "unknown_label", "line 2, column 'state'"),
    ((HEADER + "1.5,2,\xe4\n").encode("latin-1"), "unknown_label", "UTF-8"),
    (CLEAN.replace("rpm", "speed"), "missing_column", "'rpm'"),
    (CLEAN.replace(".", ","), "bad_row", "line 2"),
    ("oil_temp,rpm,rpm,state\n1,2,3,ok\n", "repeated_column", "2 columns"),
    ('oil_temp,rpm,state\n1,"1,450",ok\n', "ambiguous_number", "line 2, column 'rpm'"),
    ("oil_temp;rpm;state\n1;1.450;ok\n", "ambiguous_number", "line 2, column 'rpm'"),
    ("oil_temp,rpm,state\n", "no_data", "no examples"),
    ("oil_temp,rpm,state\n1,,ok\n", "no_data", "empty cell"),
    ("21.5,1450,0\n-3.25,980,1\n", "no_header", "--columns"),
    ("x" * 2**22 + "\n", "bad_file", "characters"),
]


@pytest.mark.parametrize(("content", "kind", "where"), FAULTS, ids=range(len(FAULTS)))
def test_fault_is_placed_in_the_text_and_named_by_its_kind(tmp_path, content, kind, where):
    with pytest.raises(DeviceError) as caught:
        read(tmp_path, content)
    assert caught.value.kind == kind
    assert "log.csv" in str(caught.value) and where in str(caught.value)


@pytest.mark.parametrize(("decimal", "rpm"), [(".", 1.25), (",", 1250)])
def test_job_settles_an_ambiguous_decimal_mark(tmp_path, decimal, rpm):
    assert read(tmp_path, "oil_temp;rpm;state\n1;1.250;ok\n", decimal=decimal)[0] == [[1, rpm]]


@pytest.mark.parametrize("names", ["x1,x2", "f00,f01", "s1,s2"])
def test_numbered_columns_need_no_features(tmp_path, names):
    text = f"timestamp,{names},state\n1700000000,1,2,ok\n"
    assert read(tmp_path, text, features=None)[0] == [[1, 2]]


@pytest.mark.parametrize("names", ["x2,x1", "x1,x3", "x1,y2", "pressure,rpm", "x,x1"])
def test_without_features_other_columns_are_refused_with_the_line_to_add(tmp_path, names):
    with pytest.raises(DeviceError) as caught:
        read(tmp_path, f"{names},state\n1,2,ok\n", features=None)
    assert caught.value.kind == "no_features"
    assert 'features = ["{}", "{}"]'.format(*names.split(",")) in str(caught.value)


def test_two_classes_on_one_output_are_0_and_1(tmp_path):
    assert read(tmp_path, CLEAN, VALUES)[1] == [[0], [1], [0]]


@given(
    rows=st.lists(st.tuples(*[st.floats(width=32, allow_infinity=False, allow_nan=False)] * 2)),
    semicolons=st.booleans(),
)
def test_any_number_comes_back_unchanged(tmp_path_factory, rows, semicolons):
    rows = [(0.5, 0.25), *rows]
    text = "oil_temp,rpm,state\n" + "".join(f"{a},{b},ok\n" for a, b in rows)
    if semicolons:
        text = text.replace(",", ";").replace(".", ",")
    assert read(tmp_path_factory.getbasetemp(), text)[0] == [list(row) for row in rows]
