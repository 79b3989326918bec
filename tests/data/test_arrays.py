"""Data sets that are kept as arrays: IDX, NumPy's files, and the bundled digits."""

import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cysinga import data, tensor
from cysinga.data import _array_files


@pytest.fixture
def x(rng):
    return rng.integers(0, 256, (6, 3, 32, 32), np.uint8)


Y = np.array([2, 0, 1, 1, 0, 2])


def idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(("ending", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx(ending, pack, x, tmp_path):
    for part, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        (tmp_path / f"{part}-images-idx3-ubyte{ending}").write_bytes(pack(idx(x[rows, 0])))
        labels = idx(Y[rows].astype(">i4"), 0x0C)
        (tmp_path / f"{part}-labels.idx1-ubyte{ending}").write_bytes(pack(labels))
    found = data.load(tmp_path)
    assert_array_equal(found.train[0], x[:4, :1], strict=True)
    assert_array_equal(found.test[1], Y[4:], strict=True)
    assert found.class_names == ["0", "1", "2"]
    with pytest.warns(data.DataWarning, match="classes 0 to 2, though no sample has 1;"):
        assert_array_equal(data.load(tmp_path / f"t10k-images-idx3-ubyte{ending}").train[1], Y[4:])
    (tmp_path / f"t10k-labels.idx1-ubyte{ending}").write_bytes(pack(idx(np.uint8([1]))))
    with pytest.raises(ValueError, match="the test part needs a target for each"):
        data.load(tmp_path)


def npy_claiming(shape):
    file = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(64)


def npz_of(content, compression):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr("x.npy", content)
        archive.writestr("y.npy", content)
    return file.getvalue()


BOASTFUL_IDX = struct.pack(">HBB3I", 0, 8, 3, 2**20, 28, 28) + bytes(64)


DAMAGED = [
    ("a.idx", BOASTFUL_IDX, "header claims"),
    ("a.idx.gz", gzip.compress(BOASTFUL_IDX), "header claims"),
    ("a.idx", idx(np.uint8([1, 2])) + b"more", "it holds more"),
    ("a.idx.gz", gzip.compress(idx(np.uint8([1, 2])))[:-6], "cut off"),
    ("a.idx", b"<html>", "not an IDX file"),
    ("a.idx", b"", "cut off"),
    ("a.npy", npy_claiming((2**30,)), "header claims"),
    ("a.npy", b"1,2,3\n4,5,6", "not a NumPy array"),
    ("a.npz", npz_of(npy_claiming((2**30,)), zipfile.ZIP_STORED), "header claims"),
    ("a.npz", npz_of(npy_claiming((2**30,)), zipfile.ZIP_DEFLATED), "header claims"),
    ("a.npz", npz_of(npy_claiming((64,)), zipfile.ZIP_STORED)[:-30], "cut off"),
    ("data_batch_1", b"\x80\x04\x8e" + struct.pack("<Q", 2**30) + b"ab", "damaged"),
    ("data_batch_1", b"\x80\x02}r" + struct.pack("<I", 2**27) + b".", "claims more"),
]


@pytest.mark.parametrize(("name", "content", "message"), DAMAGED, ids=[d[0] for d in DAMAGED])
def test_damage_is_named_without_allocating_what_it_claims(name, content, message, tmp_path):
    (file := tmp_path / name).write_bytes(content)
    path = tmp_path if name == "data_batch_1" else file
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            data.load(path, target=file if name[:2] == "a." and name != "a.npz" else None)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "names",
    ["x_train y_train x_test y_test", "trainX trainY testX testY", "images labels Xval yval"],
)
def test_npz(save, names, x, tmp_path, monkeypatch):
    monkeypatch.setattr(_array_files, "_CHUNK", 1000)
    last = x.transpose(0, 2, 3, 1)
    arrays = [np.asfortranarray(last), Y[:, None], last[:2], Y[:2, None]]
    save(tmp_path / "set.npz", **dict(zip(names.split(), arrays, strict=True)))
    found = data.load(tmp_path / "set.npz")
    assert isinstance(found.train[0], np.memmap) == (save is np.savez)
    for ours, expected in zip((*found.train, *found.test), (x, Y, x[:2], Y[:2]), strict=True):
        assert_array_equal(ours, expected, strict=True)


def test_npy_stays_on_disk(x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    with pytest.raises(ValueError, match="give their file as the target"):
        data.load(tmp_path / "x.npy")
    np.save(tmp_path / "y.npy", Y)
    for path in (tmp_path, tmp_path / "x.npy"):
        assert isinstance(data.load(path).train[0], np.memmap)
    part = data.load(tmp_path).split(0.5)
    assert not isinstance(part.train[0], np.ndarray)
    assert_array_equal(
        part.test[0], data.Dataset(train=(x, Y), class_names=["a"]).split(0.5).test[0]
    )


@pytest.fixture
def load(tmp_path):
    def load(x, y, **options):
        np.savez(tmp_path / "set.npz", x, y)
        return data.load_numpy(tmp_path / "set.npz", **options)

    return load


@pytest.mark.parametrize(
    ("shape", "layout", "expected"),
    [
        ((5, 7, 1), None, (1, 5, 7)),
        ((3, 5, 7), None, (3, 5, 7)),
        ((5, 5), None, (1, 5, 5)),
        ((5, 5), "raw", (5, 5)),
        ((9, 2), None, (9, 2)),
        ((3, 5, 4), "NHWC", (4, 3, 5)),
        ((), None, (1,)),
    ],
)
def test_layouts(shape, layout, expected, load, rng):
    found = load(rng.normal(5, 3, (6, *shape)), Y, layout=layout)
    assert found.train[0].shape[1:] == expected
    scaled = np.asarray(found.preprocessing(tensor.from_numpy(found.train[0])))
    assert_allclose([scaled.mean(), scaled.std()], [0, 1], atol=1e-9)


@pytest.mark.parametrize(
    ("y", "targets", "names"),
    [
        (np.eye(3)[Y], Y, ["0", "1", "2"]),
        (Y * 1.0, Y, ["0", "1", "2"]),
        (Y - 1, Y, ["-1", "0", "1"]),
        (np.array(["a", "b", "c"])[Y], Y, ["a", "b", "c"]),
        (Y / 4, Y[:, None] / 4, None),
        (np.arange(6) * 1000, np.arange(6)[:, None] * 1000, None),
    ],
)
def test_targets(y, targets, names, load):
    found = load(np.zeros((6, 2)), y)
    assert_array_equal(found.train[1], targets)
    assert found.class_names == names


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((2, 3, 5, 3)), [0, 1], "could be first or last"),
        (np.zeros((2, 3)), [0, np.nan], "index 1 is NaN"),
        (np.array([{}, {}]), [0, 1], "pickled Python objects"),
        (np.array(["a", "b"]), [0, 1], "inputs must be numbers"),
    ],
)
def test_unusable_arrays_are_named(x, y, message, load):
    with pytest.raises(ValueError, match=rf"set\.npz.*{message}"):
        load(x, y)


def test_a_split_is_stratified_and_seeded():
    y = np.repeat([0, 1, 2, 3], [70, 20, 9, 1])
    whole = data.Dataset(train=(np.arange(100), y), class_names=list("abcd"))
    part = whole.split(0.2)
    assert list(np.bincount(part.test[1])) == [14, 4, 2]
    assert sorted([*part.train[0], *part.test[0]]) == list(range(100))
    assert_array_equal(y[part.test[0]], part.test[1])
    assert list(part.test[0]) == list(whole.split(0.2).test[0]) != list(whole.split(seed=1).test[0])
    assert set(whole.split(0.99).train[1]) == {0, 1, 2, 3}
    for fraction in (0.001, 1):
        with pytest.raises(ValueError, match="would hold out"):
            whole.split(fraction)


def test_load_names_what_it_cannot_place(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        data.load(tmp_path / "nowhere")
    with pytest.raises(
        ValueError, match="expected a folder of images by class, a CSV or Parquet table"
    ):
        data.load(tmp_path)
    (tmp_path / "a.txt").write_text("some text")
    assert data.load(tmp_path, window=4, target=None).train[0].shape == (2, 4)
    with pytest.raises(ValueError, match="the option size does not apply"):
        data.load(tmp_path, size=3)


def test_integers_far_from_zero_are_a_quantity(tmp_path):
    np.savez(tmp_path / "ages.npz", x=np.ones((60, 2)), y=np.arange(20, 80))
    assert data.load(tmp_path / "ages.npz").class_names is None


def test_more_than_two_unnamed_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "four.npz", *np.ones((4, 6)))
    with pytest.raises(ValueError, match="its 4 arrays have no names"):
        data.load(tmp_path / "four.npz")


def test_tags_are_not_scaled(tmp_path):
    np.savez(tmp_path / "tags.npz", x=np.eye(3), y=[[1, 1], [0, 1], [0, 0]])
    assert data.load(tmp_path / "tags.npz").preprocessing.target_mean is None


def test_samples_with_no_values_are_refused(tmp_path):
    np.savez(tmp_path / "none.npz", x=np.ones((2, 0)), y=[0, 1])
    with pytest.raises(ValueError, match="samples of the train part are empty"):
        data.load(tmp_path / "none.npz")


def test_digits():
    digits = data.load_digits()
    (x, y), (test_x, test_y) = digits.train, digits.test
    assert (x.shape, test_x.shape, x.dtype) == ((1442, 1, 8, 8), (355, 1, 8, 8), np.uint8)
    assert int(x.sum()) + int(test_x.sum()) == 561_718
    assert_array_equal(np.bincount(test_y), np.bincount([*y, *test_y]) // 5)
    assert not {image.tobytes() for image in x} & {image.tobytes() for image in test_x}


def test_qmnist_has_its_class_first(x, tmp_path):
    labels = np.column_stack([Y, np.full((6, 7), 2100)]).astype(">i4")
    (tmp_path / "qmnist-train-images-idx3-ubyte").write_bytes(idx(x[:, 0]))
    (tmp_path / "qmnist-train-labels-idx2-int").write_bytes(idx(labels, 0x0C))
    assert_array_equal(data.load(tmp_path).train[1], Y)


def test_what_unpacks_past_the_memory_is_refused_early(tmp_path, monkeypatch):
    for module in ("_array_files", "_rows"):
        monkeypatch.setattr(f"cysinga.data.{module}.memory_limit", lambda: 2**24)
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros((2, 2**24), np.uint8), y=[0, 1])
    (tmp_path / "big.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 2**20) * 99)
    for name in ("big.npz", "big.csv.gz"):
        with pytest.raises(ValueError, match=f"{name}.* the memory"):
            data.load(tmp_path / name)
