import csv
import gzip
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import data, layer, loss, opt, tensor
from cysinga._io.config import decode

HEADER = ["weight", "town", "rooms", "kind"]
ROWS = [
    ["1234.5", "Zürich", "3", "flat"],
    ["-0.25", "Bern", "", "house"],
    ["17", "Sankt Gallen", "5", "flat"],
    ["2500", "", "2", "house"],
    ["8.125", "Bern", "1", "flat"],
    ["40", "Bern", "4", "house"],
]
X = [[1234.5, 3, 3], [-0.25, 1, np.nan], [17, 2, 5], [2500, 0, 2], [8.125, 1, 1], [40, 1, 4]]


def written(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def with_weights(*weights, **dialect):
    return written([HEADER, *([w, *r[1:]] for w, r in zip(weights, ROWS, strict=True))], **dialect)


CLEAN = written()
LINES = CLEAN.splitlines(keepends=True)


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def assert_clean(table):
    assert_array_equal(table.train[0], X)
    assert_array_equal(table.train[1], [0, 1] * 3)
    assert table.class_names == ["flat", "house"]
    assert table.preprocessing.categories == (None, ("", "Bern", "Sankt Gallen", "Zürich"), None)


SAME = {
    "clean": CLEAN,
    "tabs": written(delimiter="\t"),
    "pipes": written(delimiter="|"),
    "spaces": written(delimiter=" ", quoting=csv.QUOTE_ALL),
    "semicolons": written(delimiter=";").replace(".", ","),
    "separator hint": "sep=;\n" + written(delimiter=";"),
    "quoted": written(quoting=csv.QUOTE_ALL, lineterminator="\r\n"),
    "old mac": written(lineterminator="\r"),
    "doubled line ends": written(lineterminator="\r\r\n"),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": written(delimiter="\t").encode("utf-16"),
    "decomposed": CLEAN.replace("ü", "u\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank rows": "\n \n" + ",,,\n".join(LINES) + "\n\n",
    "title": "Homes, 2024\nMade by hand\n\n" + CLEAN,
    "padded title": "Homes,,,\nExported,today,,\n,,,\n" + CLEAN,
    "long title": "Homes, by town, kind, size, and year\n\n" + CLEAN,
    "title as wide as the table": "Homes, by town, kind, and year\n\n" + CLEAN,
    "stray spaces": CLEAN.replace(",", " ,\u00a0").replace("\n", " \n"),
    "empty columns": "".join(f",{line[:-1]},,\n" for line in LINES),
    "header again": "".join([*LINES[:3], LINES[0], *LINES[3:]]),
    "no header": "".join(LINES[1:]),
    "missing": CLEAN.replace("Bern,,", "Bern,N/A,").replace(",,2", ",NA,2"),
    "thousands": with_weights("1,234.5", "-.25", "17", "2,500", "8.125", "40"),
    "german": with_weights("1.234,5", "-0,25", "17", "2.500", "8,125", "40", delimiter=";"),
    "french": with_weights("1\u202f234,5", "\u22120,25", "+17", "2 500", "8,125", "4e1"),
    "accounts": with_weights("$1,234.50", "($0.25)", "$17", "$2,500", "$8.125", "40"),
    "percent": with_weights("123450%", "-25%", "1700%", "250000 %", "812.5%", "4000%"),
}


@pytest.mark.parametrize("variant", SAME)
def test_a_table_as_people_save_it(variant, save):
    assert_clean(data.load_csv(save(SAME[variant])))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "Total,,15,\n", "line 8: left out 'Total'"),
        (CLEAN + "\nSource: the land registry, 2024\nPage 1\n", "line 9: .* and 1 more"),
        ("".join([*LINES[:3], "# checked\n", *LINES[3:]]), "line 4: left out '# checked'"),
        (CLEAN + "1,Bern,2,\n", "line 8: left out a row with no 'kind'"),
        (written([[n or "ID", *r] for n, r in enumerate([HEADER, *ROWS])]), "column 'ID'"),
        (written([[n or "", *r] for n, r in enumerate([HEADER, *ROWS])]), "column 'column 1'"),
        (written([[f"{n}.0" if n else "id", *r] for n, r in enumerate([HEADER, *ROWS])]), "'id'"),
        (CLEAN.replace("5,flat", "5,Flat."), "line 4, .*'Flat.' is taken as a spelling of 'flat'"),
        (CLEAN.replace("40,Bern", "40,BERN"), "line 7, .*'BERN' is taken as a spelling"),
        (CLEAN.encode("cp1252"), "line 2: .* read as cp1252; if '1234.5,Zürich"),
    ],
    ids=[
        "total",
        "footer",
        "comment",
        "no target",
        "id",
        "unnamed",
        "real id",
        "class",
        "category",
        "windows",
    ],
)
def test_what_is_left_out_is_reported(content, message, save):
    with pytest.warns(data.DataWarning, match=message) as caught:
        assert_clean(data.load_csv(save(content)))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("a,b\n1,Zürich\n2,Genève\n3,é".encode()[:-1], "UTF-8"),
        ("a,b\n1,x\n2,y\n3,".encode("utf-8-sig") + b"\xe9", "UTF-8"),
        ("a,b\n1,x\n2,y\n3,z".encode("utf-16")[:-1], "UTF-16"),
    ],
)
def test_damaged_unicode_is_not_taken_for_a_code_page(content, name, save):
    with pytest.raises(ValueError, match=f"line 4: .* is not {name}"):
        data.load_csv(save(content))


@pytest.mark.parametrize(("word", "encoding"), [("Zürich", "mac-roman"), ("Берн", "cp1251")])
def test_another_code_page_is_shown_as_it_is_read(word, encoding, save):
    file = save(f"a,b\n1,x\n2,{word}\n".encode(encoding))
    with pytest.warns(
        data.DataWarning, match=f"line 3: .*{word.encode(encoding).decode('cp1252')}"
    ):
        data.load_csv(file)
    assert word in data.load_csv(file, encoding=encoding).class_names


@pytest.mark.parametrize("word", ["£", "a©北", "─→│", "Ã©"])
def test_utf_8_is_never_taken_for_a_code_page(word, save):
    assert word in data.load_csv(save(f"a,b\n1,x\n2,{word}\n")).class_names


REFUSED = {
    "line 4, column 'weight': '1O' is not a number": CLEAN.replace("17", "1O"),
    "line 4, column 'weight': 'inf' is infinite": CLEAN.replace("17", "inf"),
    "line 4, column 'weight': '1e999' is infinite": CLEAN.replace("17", "1e999"),
    "line 4, column 'weight': '17%' has another unit": CLEAN.replace("17", "17%"),
    "line 4, column 'weight': '1,7' has another decimal mark": CLEAN.replace("17", '"1,7"'),
    "line 4: it has 5 values, and the header on line 1 has 4": CLEAN.replace("17", "1,7"),
    "line 4: it has 3 values": CLEAN.replace("17,", ""),
    "line 7: it has 2 values": CLEAN[:-10],
    "line 4: a quote opens": CLEAN.replace("5,flat", '5,"flat'),
    "line 7: a quote opens": CLEAN.replace("4,house", '4,"house'),
    "line 3: the byte 0x81 is not UTF-8": "a,b\n1,x\n2,Zürich\n".encode("cp850"),
    "line 3: a quote opens": 'x,y\n1,a\n2,"\n3,b\n4,"\n',
    "a target of 1e.39 is too large": "x,y\n1,1e39\n2,0.5\n",
    "line 1: it has a NUL byte": CLEAN.replace("ü", "u").encode("utf-16-le"),
    "line 1: it could be the header or a row of data": "1.5,2,odd\n3,4,a\n5,6,a\n",
    "line 2, column 'a': '1.500' could have a decimal mark": "a;b\n1.500;x\n2;y\n",
    "line 3, column 'a': '1,500' could have a decimal mark": 'a,b\n2,x\n"1,500",y\n',
    "line 3, column 'a': '1.250' would be thousands": "a;b\n2,5;x\n1.250;y\n",
    "line 8: it is the sum of the rows above": "a,b\n" + "1,2.5\n" * 6 + "6,15\n",
    "line 2: it has 3 values, and line 1 above it has 2": "x,y\n1,5,a\n2,5,a\n3,5,b\n",
    "line 2: it looks like a header, and so does line 1": "a, b, c, d\n" + CLEAN,
    "line 2: it looks like a header": "My, title\ncolour,kind\n" + "red,a\nblue,b\n" * 5,
    "line 2: a quote opens": 'x,y\n1,"a\n2,"b"\n3,b\n',
    "it is empty": " \n,,\n",
    "there are no rows below its header": LINES[0],
    "no column to learn from": "a\n1\n2\n",
    "it is a workbook": b"PK\x03\x04\0\0",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_certain_is_refused(message, save):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        data.load_csv(save(REFUSED[message]))


def test_options_settle_what_the_file_does_not(save):
    assert_clean(data.load_csv(save(CLEAN.encode("cp1252")), encoding="cp1252"))
    assert_clean(data.load_csv(save("a,b,c,d\n" + written(delimiter=":")), separator=":", header=2))
    file = save("a;b\n1.500;x\n2;y\n")
    assert [data.load_csv(file, decimal=mark).train[0][0, 0] for mark in ".,"] == [1.5, 1500]
    columns = data.load_csv(save(CLEAN), categorical=["rooms"], ignore=["TOWN"]).preprocessing
    assert columns.categories == (None, ("", "1", "2", "3", "4", "5"))
    with pytest.raises(ValueError, match="line 1: there is no column 'price'; it has 'weight', "):
        data.load_csv(save(CLEAN), "price")


def test_a_target_is_classes_or_numbers(save):
    file = save("label,x\n" + "10,1\n2.0,2\n2,2\n" * 2)
    assert data.load_csv(file).class_names == ["2", "10"]
    assert_array_equal(data.load_csv(file).train[1], [1, 0, 0] * 2)
    assert_array_equal(data.load_csv(file, task="regression").train[1], [[10], [2], [2]] * 2)
    assert data.load_csv(save("x,y\n1,1.5\n2,1.5\n2,2\n2,2\n")).class_names is None
    mixed = save("x,y\n1,1\n2,2\n2,none of these\n2,2\n")
    assert data.load_csv(mixed, task="classification").class_names == ["1", "2", "none of these"]
    with pytest.raises(ValueError, match="line 4, column 'y'"):
        data.load_csv(mixed)


def test_free_text_is_left_out_but_a_counting_input_is_not(save):
    file = save("x,name,y\n" + "".join(f'{n},"line\n{n}",{n / 2}\n' for n in range(12)))
    with pytest.warns(data.DataWarning, match="'name', whose text"):
        assert data.load_csv(file).preprocessing.names == ("x",)


def test_measures_with_units_do_not_pass_for_categories_unnoticed(save):
    file = save("mass,y\n" + "".join(f"{n % 12} kg,{n / 2}\n" for n in range(48)))
    with pytest.warns(data.DataWarning, match="line 2, column 'mass': '0 kg' is taken as a categ"):
        data.load_csv(file)


def test_a_class_of_one_row_is_queried(save):
    with pytest.warns(data.DataWarning, match="line 12, .*no other row has the class 'dgo'"):
        data.load_csv(save("x,y\n" + "1,cat\n2,dog\n" * 5 + "3,dgo\n"))


def test_the_preprocessing_fills_scales_and_encodes(save):
    table = data.load_csv(save(CLEAN))
    numbers = np.nan_to_num(np.array(X)[:, ::2], nan=3)
    scaled = (numbers - numbers.mean(0)) / numbers.std(0)
    expected = np.c_[scaled[:, 0], np.eye(4)[[3, 1, 2, 0, 1, 1]], scaled[:, 1]]
    assert_allclose(table.preprocessing(tensor.from_numpy(table.train[0])), expected, atol=1e-12)


@pytest.fixture
def homes(save, rng):
    """The price is linear in the inputs, far from 0, and in large units."""
    area, town = rng.uniform(30, 200, 100).round(1), rng.choice(["Bern", "Chur"], 100)
    price = 3000 * area + 90_000 * (town == "Bern") + 2e6
    return save(written([["area", "town", "price"], *zip(area, town, price, strict=True)]))


def test_nothing_is_learnt_from_the_test_part(homes, save):
    other = save("price,town,area\n1e9,Thun,1e6\n3,Chur,\n", "other.csv")
    with pytest.warns(data.DataWarning, match=r"other\.csv, line 2, column 'town'.*'Thun'"):
        both = data.load_csv(homes, test=other)
    assert both.preprocessing._arguments() == data.load_csv(homes).preprocessing._arguments()
    assert_array_equal(both.test[0], [[1e6, -1], [np.nan, 1]])

    whole = data.load_csv(save("x,c,y\n" + "".join(f"{n**3},c{n},{n / 2}\n" for n in range(10))))
    part = whole.split(0.3)
    (x, y), columns = part.train, part.preprocessing
    assert [columns.categories[1][int(code)] for code in x[:, 1]] == [
        f"c{2 * v:g}" for v in y[:, 0]
    ]
    assert (len(columns.categories[1]), list(part.test[0][:, 1])) == (7, [-1] * 3)
    assert_allclose([columns.mean[0], columns.target_mean], [x[:, 0].mean(), y.mean()], 1e-6)
    assert_array_equal(whole.train[0][:, 1], range(10))


@pytest.mark.parametrize("use_graph", [False, True])
def test_a_saved_model_predicts_new_rows_in_the_targets_units(use_graph, homes, save, tmp_path):
    table = data.load(homes).split()
    net = cs.FeedForwardNet([layer.Linear(1)])
    net.preprocessing, net.use_graph = table.preprocessing, use_graph
    net.compile(opt.SGD(lr=0.1, momentum=0.5), loss.MSE(), {"squares": loss.MSE()})
    first = net.evaluate(*table.test)
    assert first["squares"] == pytest.approx(first["loss"] * table.train[1].var(), rel=1e-3)
    net.fit(*table.train, epochs=30, verbose=False)
    net.save(tmp_path / "model")

    loaded = cs.load(tmp_path / "model")
    new = save("Town;note;area\nBern;a;100,5\nchur;b;\nThun;c;50\n", "new.csv")
    with pytest.warns(data.DataWarning, match="line 4, column 'Town'"):
        prices = loaded.predict(data.read_rows(new, loaded))[:, 0]
    assert_allclose(prices[:2] - 2e6, [391_500, 3000 * np.median(table.train[0][:, 0])], rtol=1e-3)
    assert np.isfinite(prices[2])
    again = data.load(homes, preprocessing=loaded.preprocessing)
    assert loaded.evaluate(*again.train)["loss"] < 1e-5
    for content, message in [("town\nBern\n", "no column 'area'"), ("area,town\nx,Bern", "line 2")]:
        with pytest.raises(ValueError, match=message):
            data.read_rows(save(content, "new.csv"), loaded)


def test_an_exported_model_takes_the_same_rows(homes, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net = cs.FeedForwardNet([layer.Linear(3, 1)])
    net.preprocessing = data.load_csv(homes).preprocessing
    rows = np.array([[50, 0], [np.nan, 1], [120, -1]])
    cs.onnx.export(net, rows[:1], tmp_path / "net.onnx")
    session = runtime.InferenceSession(tmp_path / "net.onnx")
    assert_allclose(
        session.run(None, {session.get_inputs()[0].name: rows})[0], net.predict(rows), 1e-6
    )


def test_columns_are_read_as_they_were_first_written():
    columns = decode(
        {
            "type": "Columns", "names": ["type", "age"], "categories": [["a", "b"], None],
            "target": "y", "fill": [-1, 30], "mean": [0, 20], "scale": [1, 0.5], "target_mean": 1,
        },
        cs.Preprocessing,
    )  # fmt: skip
    assert_array_equal(columns(tensor.from_numpy(np.array([[1, np.nan]]))), [[0, 1, 5]])


@pytest.mark.parametrize(
    ("trained_on", "new", "expected"),
    [
        ("x,y\n1,a\n2,b\n", "x\n1,5\n2\n", [[1.5], [2]]),
        ("floor area,y\n1,a\n2,b\n", "floor area\n7\n", [[7]]),
        ("1,2,a\n3,4,a\n5,6,b\n", "7,8\n", [[7, 8]]),
        ("1,2,a\n3,4,a\n5,6,b\n", "7,8,c\n", [[7, 8]]),
        ("1,a\n3,a\n5,b\n", "7\n8\n", [[7], [8]]),
    ],
)
def test_rows_of_one_column_or_with_no_header(trained_on, new, expected, save):
    net = cs.FeedForwardNet([layer.Linear(2)])
    net.preprocessing = data.load_csv(save(trained_on)).preprocessing
    assert_array_equal(data.read_rows(save(new), net), expected)


def test_labels_follow_a_models_classes(save):
    table = data.load(save(CLEAN), class_names=["barn", "house", "flat"])
    assert_array_equal(table.train[1], [2, 1] * 3)
    with pytest.raises(ValueError, match="its class 'house' is not one of the 2 expected"):
        data.load(save(CLEAN), class_names=["barn", "flat"])


def test_a_folder_of_tables(save, tmp_path):
    save(CLEAN, "train.csv")
    assert_clean(data.load(tmp_path))
    save("".join(LINES[:3]), "test.csv")
    assert_array_equal(data.load(tmp_path).test[0], X[:2])
    save("weight,town,rooms\n1,Bern,2\n", "test.csv")
    with pytest.warns(data.DataWarning, match=r"test\.csv: left out, as it has no column 'kind'"):
        assert data.load(tmp_path).test is None


def test_a_tsv_file_need_not_escape_its_quotes(tmp_path):
    names = ['"Great" film', '"open', 'shut"', '5" wide', '"a ""b"""']
    rows = [f"{number / 2}\t{name}\n" for number, name in enumerate(names)]
    (tmp_path / "a.tsv").write_text('"x"\t"class"\n' + "".join(rows), "utf-8")
    found = data.load(tmp_path / "a.tsv")
    assert [found.class_names[label] for label in found.train[1]] == [*names[:4], 'a "b"']
