"""Tables as R, UCI and competitions give them, and columns that are easily misread."""

import csv
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cysinga as cs
from cysinga import data, tensor


@pytest.fixture
def save(tmp_path):
    def save(*lines, name="table.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return save


def encoded(table, rows):
    return table.preprocessing(tensor.from_numpy(np.float64(rows))).tolist()


@pytest.mark.parametrize(("tick", "gap"), [("1", ""), ("0", "NA"), ("2.5", "?")])
def test_one_number_and_gaps_stay_apart(tick, gap, save):
    table = data.load(save("box,y", *[f"{tick},a", f"{gap},b"] * 3))
    assert encoded(table, table.train[0][:2]) == [[0, 1], [1, 0]]


def test_a_constant_column_never_counts(save):
    table = data.load(save("rate,x,y", *[f"{1.1 * 3},1,a", "3.3,3,b"] * 3))
    assert encoded(table, [[3.3, 1], [1e6, 1]]) == [[0, -1]] * 2


def test_an_index_is_a_measurement_unless_it_counts_the_rows(save):
    rows = [f"{3 * n},{(n - 3) ** 3 % 17},{'ab'[n % 2]}" for n in range(8)]
    with pytest.warns(data.DataWarning, match="left out the column 'row_index'"):
        assert data.load(save("row_index,UV Index,y", *rows)).preprocessing.names == ("UV Index",)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["pets,y", "1,a", "None,b", "2,a"], "line 3, column 'pets': 'None' is taken as missing"),
        (["x,y", "1,Mg", "2,NA", "3,K"], "if 'NA' is a class"),
        (["x,y", "1,5000000000.5", "2,5000000090.5"], "float32's seven digits round it by up to"),
    ],
)
def test_what_may_be_lost_is_said(lines, message, save):
    with pytest.warns(data.DataWarning, match=message):
        data.load(save(*lines))


def test_repeated_names_are_numbered(save):
    with pytest.warns(data.DataWarning, match="named 'a', so the second is called 'a.2'"):
        table = data.load(save("a,a,a.1,a,y", "1,2,3,4,u", "5,6,7,8,v"))
    assert table.preprocessing.names == ("a", "a.2", "a.1", "a.3")


@pytest.mark.parametrize("separator", ["\t", " ", ";"])
def test_row_names_from_r(separator, save):
    rows = [['"mpg"', '"kind"'], *([f'"car {n}"', f"{n}.5", f'"{"uv"[n % 2]}"'] for n in range(30))]
    with pytest.warns(data.DataWarning, match="left out the column 'column 1'"):
        table = data.load(save(*map(separator.join, rows)))
    assert (table.preprocessing.names, table.class_names) == (("mpg",), ["u", "v"])


def test_aligned_numbers_before_a_tab(save):
    rows = (f'{n}.5   {n % 3}    {n % 4}0.\t"model {n % 2}"' for n in range(12))
    table = data.load(save(*rows, name="cars.data"))
    assert (table.train[0][5].tolist(), table.class_names) == ([5.5, 2, 10], ["model 0", "model 1"])


def test_the_target_is_what_the_test_part_lacks(save, tmp_path):
    save("won,odds,kind", "yes,1.5,a", "no,2.5,b", name="train.csv")
    save("odds,kind", "1.5,a", name="test.csv")
    with pytest.warns(data.DataWarning, match="has no column 'won'"):
        assert data.load(tmp_path).preprocessing.target == "won"


@pytest.mark.parametrize("target", ["label", "y"])
def test_an_id_that_the_test_part_lacks_is_not_the_target(target, save, tmp_path):
    save(f"id,odds,{target}", "1,1.5,a", "2,2.5,b", "3,2.5,b", name="train.csv")
    save(f"odds,{target}", "1.5,a", name="test.csv")
    with pytest.warns(data.DataWarning, match="left out the column 'id'"):
        assert data.load(tmp_path).preprocessing.target == target


def test_files_that_may_be_misread_or_missed(save, tmp_path):
    rows = [f"{n}.5\tred\tround\t{'uv'[n % 2]}" for n in range(19)]
    save(*rows, name="fruit.data"), save(*rows, name="fruit.test")
    with pytest.warns(data.DataWarning, match="fruit.test: left out"):
        data.load(tmp_path)
    with pytest.warns(data.DataWarning, match="read as text; if it is a table"):
        data.load(save(*rows, name="fruit.txt"))


def test_a_cell_of_any_length(save):
    limit = csv.field_size_limit()
    table = data.load(save("x,text,y", f"1,{'z' * 2 * limit},a", "2,,b"), ignore=["text"])
    assert (table.train[0].tolist(), csv.field_size_limit()) == ([[1], [2]], limit)


def test_a_long_table_takes_little_memory(save, rng):
    numbers, words = rng.normal(size=(8000, 6)).round(5), rng.choice(["oak", "birch"], (8000, 2))
    rows = np.column_stack([numbers, words])
    file = save(*map(",".join, [list("abcdefgh"), *rows]))
    data.load(save("a,b", "1,u", "2,v", name="imports.csv"))
    tracemalloc.start()
    table = data.load(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(table.train[0], np.column_stack([numbers, words[:, 0] == "oak"]))
    assert peak < 10 * file.stat().st_size


def test_a_data_frame_must_have_the_models_order(save):
    class Frame(SimpleNamespace):
        def __array__(self, *_, **__):
            return np.ones((3, 2))

    net = cs.FeedForwardNet([cs.layer.Linear(1)])
    net.preprocessing = data.load(save("a,b,y", "1,2,u", "3,4,v")).preprocessing
    assert net.predict(Frame(columns=["a", "b"])).shape == net.predict(Frame(columns=[0, 1])).shape
    with pytest.raises(ValueError, match="takes 'a' where the column 'b' is"):
        net.predict(Frame(columns=["b", "a"]))
