"""DataFrames, Parquet files and dates."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import data, layer, loss, metric, opt, tensor, zoo
from cysinga._io.config import encode

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))


def trained(shop, target="level"):
    dataset = data.load(shop, target=target, ignore=["sales" if target == "level" else "level"])
    net = zoo.tabular(dataset, hidden=[16])
    net.fit(*dataset.train, epochs=2, verbose=False)
    return net


@pytest.mark.parametrize("kind", ["pandas", "nullable", "polars", "pyarrow", "parquet", "reread"])
def test_a_frame_reads_as_its_csv_does(shop, tmp_path, kind):
    shop.to_csv(tmp_path / "shop.csv", index=False)
    shop.set_index(shop.index[::-1] ** 2).to_parquet(tmp_path / "shop.parquet")
    source = {
        "pandas": shop,
        "nullable": shop.convert_dtypes(),
        "polars": pl.from_pandas(shop),
        "pyarrow": pa.Table.from_pandas(shop),
        "parquet": tmp_path / "shop.parquet",
        "reread": pd.read_csv(tmp_path / "shop.csv", float_precision="round_trip"),
    }[kind]
    found, expected = data.load(source), data.load(tmp_path / "shop.csv")
    assert_array_equal(found.train[0], expected.train[0])
    assert_array_equal(found.train[1], expected.train[1])
    assert encode(found.preprocessing) == encode(expected.preprocessing)


def test_columns_are_found_by_name(shop, tmp_path):
    trained(shop).save(tmp_path / "net.safetensors")
    net, shuffled = cs.load(tmp_path / "net.safetensors"), shop[shop.columns[::-1]].assign(more=1)
    rows = data.read_rows(shop, net)
    for frame in (shuffled, pl.from_pandas(shuffled)):
        assert_array_equal(net.predict(frame), net.predict(rows))
    expected = net.evaluate(rows, (shop.level == "low").to_numpy(np.int64))
    for y in (None, "level", shop.level, list(shop.level)):
        assert net.evaluate(shuffled, y) == expected
    assert_allclose(net.predict(shop[3:4]), net.predict(rows[3:4]))
    assert np.isfinite(net.predict(shop[:2].assign(town=np.nan, rating=None, day=pd.NaT))).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.drop(columns="stock"), "no column 'stock'"),
        (lambda it: it.assign(stock=it.stock.astype(str)), "'stock' holds text"),
        (lambda it: it.assign(stock="many"), "column 'stock': 'many' is not a number"),
        (lambda it: it.assign(stock=it.day), "'stock' holds dates"),
        (lambda it: it.assign(town=it.stock), "'town' holds numbers"),
        (lambda it: it.assign(town=it.day), "'town' holds dates"),
        (lambda it: it.assign(town=it.open), "'town' holds booleans"),
        (lambda it: it.assign(open=it.price), "'open' holds numbers"),
        (lambda it: it.assign(day=it.stock), "'day' holds numbers"),
        (lambda it: it.assign(day="soon"), "column 'day': 'soon' is not a date"),
        (lambda it: it.assign(price=np.inf), "row 1, column 'price': it is infinite"),
        (lambda it: it[:0], "empty"),
    ],
)
def test_a_changed_column_is_named(shop, change, message):
    with pytest.raises(ValueError, match=message):
        trained(shop).predict(change(shop))


def test_numbers_that_were_text_may_stay_so(shop):
    written = shop.assign(stock=shop.stock.astype(str))
    net = trained(written)
    assert_array_equal(net.predict(written), net.predict(shop))


def test_classes_that_are_numerals_are_found_by_name(shop):
    shop = shop.assign(level=(shop.level == "low") * 3 + 1)
    net = trained(shop)
    expected = net.evaluate(data.read_rows(shop, net), (shop.level // 3).to_numpy())
    assert net.evaluate(shop, shop.level) == net.evaluate(shop) == expected
    with pytest.raises(ValueError, match="class '2' is not one of its own"):
        net.evaluate(shop.assign(level=2))


@pytest.mark.parametrize(
    ("target", "criterion", "score", "outputs"),
    [
        ("level", loss.SoftmaxCrossEntropy(), metric.Accuracy(), 2),
        ("level", loss.BinaryCrossEntropyWithLogits(), metric.BinaryAccuracy(), 1),
        ("sales", loss.MSE(), metric.R2(), 1),
    ],
)
@pytest.mark.parametrize("apart", [False, True])
def test_any_net_learns_its_preprocessing_from_a_frame(
    shop, target, criterion, score, outputs, apart
):
    frame = shop.drop(columns="sales" if target == "level" else "level")
    given = (frame.drop(columns=target), frame[target]) if apart else (frame, target)
    net = zoo.mlp(outputs).compile(opt.Adam(lr=3e-3), criterion, score)
    history = net.fit(*given, epochs=12, validation=frame[:50], verbose=False)
    assert history[-1][f"val_{score.name}"] > 0.8
    assert net.evaluate(*given)[score.name] > 0.8
    assert target not in net.preprocessing.names


def test_a_frame_of_numbers_is_an_array_whose_names_are_kept(shop, tmp_path):
    frame, y = shop[["price", "stock"]], shop[["sales"]]
    net = cs.FeedForwardNet([layer.Linear(1)]).compile(opt.Adam(), loss.MSE())
    net.fit(frame, y, verbose=False)
    net.save(tmp_path / "net.safetensors")
    net, expected = cs.load(tmp_path / "net.safetensors"), net.predict(frame.to_numpy())
    assert net.preprocessing is None
    assert_array_equal(net.predict(shop[["stock", "town", "price"]]), expected)
    assert_array_equal(net.predict(frame.set_axis([0, 1], axis=1)), expected)
    with pytest.raises(ValueError, match="no column 'price'"):
        net.predict(shop[["stock", "rating"]])


def test_a_frame_of_encoded_rows_is_taken_as_they_are(shop):
    net = trained(shop)
    rows = data.read_rows(shop, net)
    for names in (None, net.preprocessing.names):
        assert_array_equal(net.predict(pd.DataFrame(rows, columns=names)), net.predict(rows))


def test_the_codes_of_categories_may_be_integers(shop):
    net = trained(shop)
    rows, columns = data.read_rows(shop, net), net.preprocessing
    coded = [name for name, known in zip(columns.names, columns.categories, strict=True) if known]
    frame = pd.DataFrame(rows, columns=columns.names).astype(dict.fromkeys(coded, int))
    for given in (frame, pl.from_pandas(frame), frame[:1]):
        assert_array_equal(net.predict(given), net.predict(rows[: len(given)]))
    with pytest.raises(ValueError, match="'town' holds numbers"):
        net.predict(frame.assign(town=99))


def test_integers_that_may_be_values_are_not_codes():
    net = cs.FeedForwardNet([layer.Identity()])
    net.preprocessing = data.Columns(
        names=["paid", "floor"], categories=[["no", "yes"], ["1", "2", "3"]], fill=[-1, -1]
    )
    with pytest.warns(data.DataWarning, match="'floor' is taken as values, not as indices"):
        found = net.predict(pd.DataFrame({"paid": [1, 0], "floor": [1, 2]}))
    assert found.tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 1, 0]]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%Y",
        "%B %d, %Y",
    ],
)
def test_dates_are_days(tmp_path, form):
    times = pd.date_range("2023-12-20", periods=30, freq="25h" if ":" in form else "D")
    cells = [*times.strftime(form), ""]
    pd.DataFrame({"when": cells, "y": np.arange(31) / 2}).to_csv(tmp_path / "t.csv", index=False)
    expected = (times - pd.Timestamp(0)) / pd.Timedelta(days=1)
    assert_allclose(data.load(tmp_path / "t.csv").train[0][:, 0], [*expected, np.nan], 1e-12)


def test_the_order_of_day_and_month_is_kept_or_warned_of():
    net = cs.Model()
    net.preprocessing = data.load(
        pd.DataFrame({"on": ["25/01/1970", "01/02/1970"], "y": [0.5, 1]})
    ).preprocessing
    assert data.read_rows(pd.DataFrame({"on": ["03/01/1970", "1970-01-05"]}), net).tolist() == [
        [2],
        [4],
    ]
    with pytest.warns(data.DataWarning, match="'03/01/1970' is read with its month first"):
        data.load(pd.DataFrame({"on": ["03/01/1970", "01/02/1970"], "y": [0.5, 1]}))


def test_a_date_gives_its_seasons():
    columns = data.Columns(names=["on"], categories=[None], fill=[0], formats=["%Y-%m-%d"])
    days = np.array([[19000.3], [20011.75]])
    angles = 2 * np.pi * days / [365.2425, 7, 1]
    expected = np.hstack([days, np.stack([np.sin(angles), np.cos(angles)], 2).reshape(2, 6)])
    assert_allclose(columns(tensor.from_numpy(days)), expected, atol=1e-9)


def test_a_damaged_parquet_file_is_named(shop, tmp_path):
    shop.to_parquet(file := tmp_path / "shop.parquet")
    Path(file).write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"shop\.parquet: it does not read as Parquet"):
        data.load(file)


def test_bare_numbers_as_classes(shop):
    shop = shop.assign(level=np.arange(400) % 3 + 1)
    net, some = trained(shop), shop[shop.level < 3]
    assert net.evaluate(shop, shop.level.to_numpy()) == net.evaluate(
        shop, shop.level.to_numpy() - 1
    )
    assert net.evaluate(shop, shop[["level"]]) == net.evaluate(shop)
    with pytest.warns(data.DataWarning, match="taken as indices"):
        net.evaluate(some, some.level.to_numpy())


def test_booleans_as_classes(shop):
    net = trained(shop := shop.assign(level=shop.level == "low"))
    assert net.evaluate(shop, shop.level.to_numpy()) == net.evaluate(shop)


def test_other_names_are_not_taken_silently(shop):
    frame = shop[["price", "stock"]]
    with pytest.raises(ValueError, match="no column 'price'"):
        trained(shop[["price", "stock", "sales", "level"]]).predict(frame.add_prefix("x_"))
    net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.Adam(), loss.SoftmaxCrossEntropy())
    net.fit(frame, shop.level, verbose=False)
    assert net.class_names == ["high", "low"]
    with pytest.warns(data.DataWarning, match="taken in order as 'price', 'stock'"):
        net.predict(frame.add_prefix("x_"))


def test_a_target_that_is_computed_from_a_column_leaves_it_in(shop):
    net = zoo.mlp(1).compile(opt.Adam(), loss.MSE())
    net.fit(shop[["price", "town"]], shop.price * 2, verbose=False)
    assert net.preprocessing.names == ("price", "town")


def test_a_missing_target_is_refused(shop):
    with pytest.raises(ValueError, match="row 3: it has no target"):
        trained(shop, "sales").evaluate(shop.assign(sales=shop.sales.where(shop.index != 2)))


def test_frames_that_numpy_makes_numbers_of_stay_arrays():
    net, y = (
        cs.FeedForwardNet([layer.Linear(2, 1)]).compile(opt.Adam(), loss.MSE()),
        np.ones((3, 1)),
    )
    net.fit(pd.DataFrame({"a": pd.Categorical([1, 2, 3]), "b": [0.5, 1, 2]}), y, verbose=False)
    net.fit(pd.DataFrame(np.ones((3, 2)), columns=["a", "a"]), y, verbose=False)
    assert net.preprocessing is None


def test_a_named_index_in_parquet_comes_first(shop, tmp_path):
    shop.set_index("day").to_parquet(tmp_path / "shop.parquet")
    columns = data.load(tmp_path / "shop.parquet").preprocessing
    assert (columns.names[0], columns.target) == ("day", "level")


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_long_integers_and_short_durations(kind):
    long = pd.array([2**60, None, 2**61], "Int64")
    short = pd.to_timedelta([1500, 250, None], "us")
    frame = pd.DataFrame({"a": long, "b": short.as_unit("us"), "c": short.as_unit("ns")})
    expected = [[2**60, 0.0015, 0.0015], [np.nan, 0.00025, 0.00025], [2**61, np.nan, np.nan]]
    assert_allclose(data.load(kind(frame.assign(y=[0.5, 1, 2]))).train[0], expected, 1e-12)


def test_a_parquet_file_of_more_values_than_the_memory_holds(tmp_path, monkeypatch):
    pd.DataFrame(np.zeros((10**5, 2)), columns=["a", "b"]).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr("cysinga.data._rows.memory_limit", lambda: 1 << 20)
    with pytest.raises(ValueError, match=r"a\.parquet: its 200,000 values are too many"):
        data.load(tmp_path / "a.parquet")


@pytest.mark.filterwarnings("error")
def test_times_in_several_zones_are_warned_of():
    def days(other):
        frame = pd.DataFrame({"at": ["1970-01-02T12:00+01:00", other], "y": [0.5, 1]})
        return data.load(frame).train[0][:, 0].tolist()

    assert days("1970-01-03T06:00:00+02:00") == [1.5, 2.25]
    with pytest.warns(data.DataWarning, match="are in different time zones"):
        assert days("1970-01-03T06:00:00-0500") == [1.5, 2.25]


def test_dates_that_a_spreadsheet_has_saved_again_are_read_unless_in_doubt():
    net = cs.Model()
    net.preprocessing = data.Columns(
        names=["on"], categories=[None], fill=[0], formats=["%Y-%m-%d"]
    )

    def days(*cells):
        return data.read_rows(pd.DataFrame({"on": cells}), net)[:, 0]

    for cells in (
        ("02.01.1970", "21.01.1970"),
        ("1/2/1970", "1/21/1970"),
        ("2 Jan 1970", "21 Jan 1970"),
    ):
        assert_array_equal(days(*cells, ""), [1, 20, np.nan])
    for cell in "1/2/1970", "21/01/70", "45300":
        with pytest.raises(ValueError, match="is not a date like those of training"):
            days(cell)


def test_one_odd_date_does_not_swap_the_days_and_months_of_the_rest():
    net = cs.Model()
    net.preprocessing = data.Columns(
        names=["on"], categories=[None], fill=[0], formats=["%d/%m/%Y"]
    )
    with pytest.raises(ValueError, match="'05/13/2024' is not a date like those of training"):
        data.read_rows(pd.DataFrame({"on": ["01/02/2024", "05/13/2024"]}), net)


def test_integers_wider_than_numpys():
    polars = pytest.importorskip("polars")
    net = cs.Model()
    net.preprocessing = data.Columns(names=["n"], categories=[None], fill=[0])
    frame = polars.DataFrame({"n": [2**100, 3]}, schema={"n": polars.Int128})
    assert_array_equal(data.read_rows(frame, net)[:, 0], [2.0**100, 3])
