"""What the columns of a table are taken for, in training and in new rows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cysinga as cs
from cysinga import data, layer
from cysinga.data import _table_file


@pytest.fixture
def save(tmp_path):
    def save(header, *rows, name="table.csv"):
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        (tmp_path / name).write_text("\n".join(lines) + "\n", "utf-8")
        return tmp_path / name

    return save


@pytest.fixture
def with_column(save):
    """A table with these cells as its first input, beside another input and a numeric target."""
    return lambda name, cells: save(
        f"{name},x,y", *([c, n % 7, n / 4] for n, c in enumerate(cells))
    )


@pytest.fixture
def with_target(save):
    return lambda name, cells: save(f"x,{name}", *([n / 4, c] for n, c in enumerate(cells)))


def new_rows(table, file):
    net = cs.FeedForwardNet([layer.Linear(1)])
    net.preprocessing = table.preprocessing
    return data.read_rows(file, net)


def test_tickets_that_are_mostly_numbers_are_text(with_column):
    file = with_column("ticket", [f"A/5 {n}" if n % 4 == 0 else 7 * n for n in range(80)])
    with pytest.warns(data.DataWarning, match="left out the column 'ticket'"):
        assert data.load(file).preprocessing.names == ("x",)


def test_an_open_ended_grade_makes_categories(with_column):
    with pytest.warns(data.DataWarning, match=r"line 5, .*because of '3\+'"):
        table = data.load(with_column("children", [0, 1, 2, "3+"] * 3))
    assert table.preprocessing.categories[0] == ("0", "1", "2", "3+")


def test_postcodes_are_categories_that_survive_a_spreadsheet(with_column, save):
    table = data.load(with_column("Zip code", ["02134", "10001"] * 3))
    rows = new_rows(table, save("zip code,x", [2134, 0], ["10001.0", 0], name="new.csv"))
    assert_array_equal(rows[:, 0], [0, 1])


def test_answers_are_matched_in_any_spelling(with_column, save):
    with pytest.warns(data.DataWarning, match="'no' is taken as a spelling of 'No'"):
        table = data.load(with_column("member", ["Yes", "No", "No", "no"]))
    assert table.preprocessing.categories[0] == ("No", "Yes")
    rows = new_rows(table, save("member,x", ["TRUE", 0], [0, 0], ["y", 0], name="new.csv"))
    assert_array_equal(rows[:, 0], [1, 0, 1])
    assert len(data.load(with_column("gas", ["Co", "CO"] * 2)).preprocessing.categories[0]) == 2


def test_a_name_that_starts_with_row_is_no_identifier(with_column):
    assert "rowing" in data.load(with_column("rowing", [5, 90, 17, 33])).preprocessing.names


@pytest.mark.parametrize("text", ["1 High St\nFlat 3, Leeds, UK\nEarth", "Well, yes,\nno, no, no"])
def test_quoted_line_breaks_may_have_commas(text, with_column):
    table = data.load(with_column("note", [f'"{text}"', "none given"] * 3))
    assert (len(table.train[0]), table.preprocessing.categories[0][0]) == (6, text)


def test_what_savetxt_writes(tmp_path, rng):
    values = rng.normal(size=(9, 3))
    np.savetxt(tmp_path / "table.txt", values, header="a b y")
    table = data.load(tmp_path / "table.txt")
    assert table.preprocessing.names == ("a", "b")
    assert_array_equal(table.train[0], values[:, :2])
    assert isinstance(data.load(tmp_path / "table.txt", window=8).preprocessing, data.Vocabulary)


def test_many_numbered_classes(with_target):
    letters = list(range(26)) * 3
    assert data.load(with_target("label", letters)).class_names == list(map(str, range(26)))
    with pytest.warns(data.DataWarning, match="'letter' is taken as a quantity, from 0 to 25"):
        assert data.load(with_target("letter", letters)).class_names is None
    with pytest.warns(data.DataWarning, match="'price' is taken as 3 classes"):
        data.load(with_target("price", [1000, 2500, 4000] * 2))


@pytest.mark.parametrize("names", [["007", "010"], ["1.1", "1.10"], [f"{10**19}", f"{10**19 + 1}"]])
def test_classes_that_numbers_would_merge_or_respell(names, with_target):
    assert data.load(with_target("y", names * 2), task="classification").class_names == names


def test_the_target_is_a_name_that_is_not_ignored(save):
    file = save("x,y,note", [1, 0.5, "a"], [2, 1.5, "b"])
    assert data.load(file, ignore=["note"]).preprocessing.target == "y"
    with pytest.raises(TypeError, match="target is a name"):
        data.load(file, target=0)


def test_three_parts_whose_classes_differ_in_capitals(save, tmp_path):
    save("town,y", ["Bern", "Yes"], ["Chur", "No"], name="train.csv")
    save("town,y", ["Chur", "yes"], name="val.csv")
    test = save("town,y", ["Bern", "NO"], name="test.csv")
    table = data.load(tmp_path, header=1)
    assert table.class_names == ["No", "Yes"]
    assert (table.test[1], table.validation[1], table.validation[0]) == (0, 1, 1)
    assert data.load(test, header=1, class_names=["Yes", "No"]).train[1] == 1


def test_new_rows_that_may_be_misread(with_column, save):
    table = data.load(with_column("share", ["10%", "20%", "45%"]))
    with pytest.warns(data.DataWarning, match="line 2, column 'share': 45 is far from"):
        new_rows(table, save("share,x", [45, 1], name="new.csv"))
    with pytest.warns(data.DataWarning, match="no header, so its columns are taken as 'share', "):
        assert_array_equal(new_rows(table, save("0.2,1", name="new.csv")), [[0.2, 1]])


def test_a_last_new_row_with_one_value_is_no_footer(with_column, save):
    table = data.load(with_column("town", ["Bern", "Chur"] * 2))
    rows = new_rows(table, save("town,x", ["Bern", 1], ["Chur", ""], name="new.csv"))
    assert_array_equal(rows, [[0, 1], [1, np.nan]])


@pytest.mark.parametrize("last", ["Average,2", "12:30,"])
def test_a_last_new_row_that_is_worded_like_a_footer_is_kept(last, with_column, save):
    table = data.load(with_column("grade", ["Good", "Average", "12:30"] * 2))
    assert len(new_rows(table, save(f"grade,x\nGood,1\n{last}", name="new.csv"))) == 2


@pytest.mark.parametrize("text", ["x,z\n1,2\n,\n3,4", "x\n1\n\n3", 'x\n1\n""\n3'])
def test_a_new_row_with_no_values_is_reported(text, save):
    table = data.load(save("x,y", [1, 0.5], [2, 1.5], [4, 0.25]))
    with pytest.warns(data.DataWarning, match="line 3: left out a row with no values"):
        assert_array_equal(new_rows(table, save(text, name="new.csv")), [[1], [3]])


@pytest.mark.parametrize("header", ["id,zip,a,b,label", "Survey\n\nid,zip,a,b,label"])
def test_plain_numbers_are_read_alike_the_quick_way(header, save, rng, monkeypatch):
    rows = [[n, f"0{n % 3}", rng.normal(), f"{n % 9}.125", n % 4] for n in range(500)]
    file = save(header, *rows)
    quickly = _table_file.read_table(file, None, None, None)
    with pytest.warns(data.DataWarning, match="left out the column 'id'"):
        quick = data.load(file)
    monkeypatch.setattr(_table_file, "_plain_numbers", lambda *_: None)
    with pytest.warns(data.DataWarning, match="left out the column 'id'"):
        usual = data.load(file)
    assert quickly.numbers
    assert list(quickly.lines) == _table_file.read_table(file, None, None, None).lines
    assert quick.preprocessing._arguments() == usual.preprocessing._arguments()
    for ours, theirs in zip(quick.train, usual.train, strict=True):
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("row", "fault"), [([1], "1 values"), (["1-2", 1], "not a"), (["1e999", 1], "infinite")]
)
def test_a_fault_deep_in_plain_numbers_has_its_line(row, fault, save):
    rows = [[n % 5, 0.5] for n in range(450)]
    with pytest.raises(ValueError, match=f"line 452.*{fault}"):
        data.load(save("a,y", *rows, row, *rows))
