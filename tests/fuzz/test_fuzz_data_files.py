"""Damaged data sets are read, or refused by name."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from formats import idx, npy, tar_header, tarred, zipped
from fuzzing import accepts, campaign
from mutations import NUMBERS, damaged, damaged_json
from PIL import Image

import cysinga as cs
from cysinga import data

X = np.arange(96, dtype=np.uint8).reshape(6, 4, 4)
Y = np.array([2, 0, 1, 1, 0, 2])
DTYPES = [
    "u1", "i1", "?", "<f2", ">f4", "<f8", "<i8", "<u8", "<c8", "S1", "S8", "<U1", "<U2", "S0", "V0",
    "V8", "O", "<M8[s]", "<m8", "(2,)<f4", "(0,)u1", "g", "", [], [("a", "<i8")], [()], 1, None,
]  # fmt: skip
COMPRESSIONS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
MARKS = [
    *(mark.encode() for mark in ',;\t|"\n\r #.-+%($e\0\ufeff\u2028\u0663\u00b2\u2212\u00a0'),
    b'""', b"\n\n", b",,", b"NA", b"inf", b"1e999", b"1e308", b"-1e308", b"1e-320", b"9" * 400,
    b"9" * 5000, b"1,234", b"1_0", b"\xff\xfe", b"\xe9", b"sep=;\n", b"total", b"label",
]  # fmt: skip


def fuzz(root, count, files, read=data.load):
    """`files(rng, log)` gives the name and content of each."""

    def use(folder):
        found = read(folder)
        if isinstance(found, data.Dataset):
            with suppress(ValueError):  # such as for NaN; a Dataset does not know its file
                found.preprocessing  # noqa: B018

    def case(rng, log):
        # Windows does not remove a file that an array still maps.
        with TemporaryDirectory(dir=root, ignore_cleanup_errors=True) as made:
            folder = Path(made)
            for name, content in files(rng, log).items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
            outcomes.add(accepts(lambda: use(folder), folder))

    outcomes = set()
    campaign(count, case)
    assert outcomes == {True, False}


def one_changed(rng, log, files, change):
    name = rng.choice(list(files))
    log.append(name)
    return files | {name: change(files[name])}


def gzipped(rng, log, content, pieces=()):
    """Damaged before it is packed, or after."""
    if rng.random() < 0.5:
        return gzip.compress(damaged(rng, log, content, pieces), 1, mtime=0)
    log.append("packed")
    return damaged(rng, log, gzip.compress(content, 1, mtime=0))


def other_shape(rng, shape):
    shape = list(shape)
    for _ in range(rng.randint(1, 2)):
        place = rng.randint(0, len(shape))
        new = rng.choice([[], [1], [0], [rng.choice(NUMBERS)], [rng.choice(NUMBERS)], [1] * 70])
        shape[place : place + rng.randint(0, 1)] = new
    return tuple(shape)


def damaged_npy(rng, log, array):
    kind = rng.random()
    if kind < 0.3:
        return damaged(rng, log, npy(array), [b"(", b"[" * 300, b"-" * 3000, b"L", b"\\", b"\n "])
    claims = {"shape": other_shape(rng, array.shape)} if kind < 0.55 else {}
    if kind > 0.45:
        claims["descr"] = rng.choice(DTYPES)
    log.append(repr(claims))
    try:  # with as many bytes as it claims, if those are few
        size = np.prod(claims.get("shape", array.shape), dtype=object)
        size *= np.dtype(claims.get("descr", array.dtype)).itemsize
    except (TypeError, ValueError):
        size = -1
    body = rng.choice([rng.randbytes, bytes])(size) if 0 <= size < 5000 else array.tobytes()
    return npy(array, **claims)[: -array.nbytes] + body


def damaged_arrays(rng, log, arrays):
    name = rng.choice(list(arrays))
    log.append(name)
    return {n: damaged_npy(rng, log, x) if n == name else npy(x) for n, x in arrays.items()}


def test_idx(tmp_path):
    def files(rng, log):
        arrays = {"train-images-idx3-ubyte": X, "train-labels-idx1-ubyte": Y.astype(np.uint8)}
        name, kind = rng.choice(list(arrays)), rng.random()
        log.append(name)
        if kind < 0.6:
            content = rng.choice([damaged, gzipped])(rng, log, idx(arrays[name]))
        else:
            shape = [n % 2**32 for n in other_shape(rng, arrays[name].shape)]
            log.append(f"shape {shape}")
            body = X[:0] if 0 in shape else arrays[name]
            content = idx(body, rng.choice([8, 8, 9, 11, 13]), shape)
            content = gzip.compress(content) if kind < 0.8 else content
        return {name: idx(array) for name, array in arrays.items()} | {name: content}

    fuzz(tmp_path, 60, files)


ARRAYS = {"x.npy": X, "y.npy": Y, "x_test.npy": X[:2], "y_test.npy": Y[:2]}


def test_npy(tmp_path):
    fuzz(tmp_path, 60, lambda rng, log: damaged_arrays(rng, log, ARRAYS))


def test_npz(tmp_path):
    def files(rng, log):
        if rng.random() < 0.3:
            return {"a.npz": zipped(damaged_arrays(rng, log, {"x.npy": X, "y.npy": Y}))}
        whole = zipped({"x.npy": npy(X), "y.npy": npy(Y)}, rng.choice(COMPRESSIONS))
        return {"a.npz": damaged(rng, log, whole)}

    fuzz(tmp_path, 60, files)


def test_singa_states(tmp_path):
    arrays = {"a.W.npy": np.ones((2, 3), np.float32), "a.b.npy": np.ones((1, 3), np.float32)}
    listed = {n[:-4]: {"state_type": 0, "shape": x.shape, "dtype": 0} for n, x in arrays.items()}

    def files(rng, log):
        part = rng.choice(["arrays", "inner", "attributes", "outer"])
        log.append(part)
        members = {name: npy(x) for name, x in arrays.items()}
        members = damaged_arrays(rng, log, arrays) if part == "arrays" else members
        inner, text = zipped(members, rng.choice(COMPRESSIONS)), json.dumps(listed)
        inner = damaged(rng, log, inner) if part == "inner" else inner
        text = damaged_json(rng, log, text) if part == "attributes" else text
        outer = zipped({"tensor_dict.npz": inner, "states_attr.json": text}, rng.choice([0, 8]))
        return {"a.zip": damaged(rng, log, outer) if part == "outer" else outer}

    fuzz(tmp_path, 60, files, lambda folder: cs.read_singa_states(folder / "a.zip"))


def cifar(pickled, protocol=2):
    """CIFAR-100 has the fewest files."""
    names = [f"n{number}" for number in range(100)]
    if not pickled:
        batch, text = bytes([1, 2]) + bytes(3072), "\n".join(names).encode()
        return {"train.bin": batch, "test.bin": batch, "fine_label_names.txt": text}
    batch = pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "fine_labels": [2]}, protocol)
    return {"train": batch, "test": batch, "meta": pickle.dumps({"fine_label_names": names}, 2)}


def test_cifar_folders(tmp_path):
    def files(rng, log):
        whole = cifar(rng.random() < 0.8, rng.randint(2, 5))
        return one_changed(rng, log, whole, lambda content: damaged(rng, log, content))

    fuzz(tmp_path, 60, files)


def test_cifar_archives(tmp_path):
    kinds = [
        tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.XHDTYPE, tarfile.XGLTYPE,
        tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_SPARSE,
    ]  # fmt: skip
    records = [b"", b"30 size=99999999999999999999\n", b"21 GNU.sparse.map=x,\n", b"0 a=b\n"]

    def files(rng, log):
        whole = tarred(cifar(rng.random() < 0.5))
        if rng.random() < 0.5:
            return {"a.tar.gz": gzipped(rng, log, whole)}
        entry = rng.choice(["train.bin", "x"]), rng.choice([*NUMBERS, -512, 30]), rng.choice(kinds)
        record, times = rng.choice(records), rng.choice([1] * 20 + [400])
        log.append(f"{entry} {record} {times} times")
        extra = (tar_header(*entry) + record.ljust(512 * bool(record), b"\0")) * times
        before = rng.choice([b"", tar_header("empty", 0)])
        return {"a.tar.gz": rng.choice([bytes, gzip.compress])(before + extra + whole)}

    fuzz(tmp_path, 60, files)


TABLES = [
    "a,b,label\n" + "".join(f"{n},{n / 4},{n % 2}\n" for n in range(6)),
    "1 2.5 0.1\n2 3.5 0.7\n3 1e3 0.4\n4 -2 0.9\n",
    'Sales\n\nid;town;area;price\n1;"Ayr; N";1,5;1.200,50\n2;Ely;NA;(30)\n3;ely;5%;$7\n4;;2;8\n',
    "zip\tgrade\tok\tclass\n02134\t1\tyes\tcat\n10001\t3\tno\tdog\n02134\t2\tYES\tcat\n",
]


def table(rng, log, text):
    change = gzipped if rng.random() < 0.1 else damaged
    return {"a.csv": change(rng, log, text.encode(rng.choice(["utf-8"] * 9 + ["utf-16"])), MARKS)}


def test_tables(tmp_path):
    fuzz(tmp_path, 100, lambda rng, log: table(rng, log, rng.choice(TABLES)))


@pytest.mark.filterwarnings("ignore::cysinga.data.DataWarning")
@pytest.mark.parametrize("text", [TABLES[0], TABLES[3]], ids=["numbers", "categories"])
def test_rows_for_a_model(text, tmp_path):
    (path := tmp_path / "a.csv").write_text(text, "utf-8")
    model = cs.Model()
    model.preprocessing = data.load(path).preprocessing
    fuzz(
        tmp_path,
        60,
        lambda rng, log: table(rng, log, text),
        lambda it: data.read_rows(it / "a.csv", model),
    )


DATES = [
    "2024-02-29", "2024-02-29T23:59:59.5+02:00", "0001-01-01 00:00Z", "9999-12-31T23:59-12:00",
    "31/01/2024 1:05 PM", "1/2/24 13:05:59", "29.02.2024", "3 Mar 2024, 12:00 UTC", "May 5, 2024",
]  # fmt: skip


def test_dates(tmp_path):
    pieces = [
        *(it.encode() for it in "-/.:TZ+ 09\u0663"),
        b"24:00",
        b" AM",
        b"-W01-1",
        b"%",
        b"NaT",
    ]

    def files(rng, log):
        date = rng.choice(DATES).encode()
        cells = [date, damaged(rng, log, date, pieces)]
        return {"a.csv": b"on;y\n%s;0.5\n%s;2.5\n" % tuple(cells)}

    def read(folder):
        (model := cs.Model()).preprocessing = data.load(folder).preprocessing
        assert not np.isinf(data.read_rows(folder / "a.csv", model)).any()

    fuzz(tmp_path, 150, files, read)


def tokenizer():
    """Reading the texts does not need its definition."""
    return data.Tokenizer(definition="", max_length=8)


def test_tables_of_texts(tmp_path):
    rows = [("id", "text", "label"), *((n, f'a "{n}" is so good', n % 2) for n in range(6))]

    def files(rng, log):
        separator = rng.choice(",\t")
        return table(rng, log, "".join(f"{separator.join(map(str, row))}\n" for row in rows))

    fuzz(tmp_path, 100, files, lambda folder: data.load(folder, preprocessing=tokenizer()))


def test_folders_of_texts(tmp_path):
    def files(rng, log):
        content = "très bon\n".encode(rng.choice(["utf-8", "utf-16", "cp1252"]))
        return {"a/1.txt": content, "b/1.txt": rng.choice([damaged, gzipped])(rng, log, content)}

    fuzz(tmp_path, 30, files, lambda folder: data.load(folder, preprocessing=tokenizer()))


def arrow_columns():
    pa = pytest.importorskip("pyarrow")
    whole = pa.array([0, 1, None, 1, 2**31 - 1, -(2**31)])
    kinds = pa.timestamp("ns"), pa.timestamp("s", "UTC"), pa.duration("s"), pa.duration("ns")
    return [
        *(whole.cast(kind) for kind in (*kinds, pa.decimal128(25, 2), pa.bool_(), pa.string())),
        *(pa.array([0, 1, 2, 2**63 - 1, 0, 1]).cast(kind) for kind in kinds[::3]),
        whole.cast(pa.int32()).cast(pa.date32()),
        whole.dictionary_encode(),
        pa.nulls(6),
        pa.array([2**64 - 1, 0] * 3, pa.uint64()),
        pa.array([1, 2] * 3, pa.time64("us")),
        pa.array(np.float16([1, 2, 3] * 2)),
        pa.array([np.nan, 1e308, -1e308, 0.5, None, 0]),
        pa.array([np.inf, 1.0] * 3),
        pa.array([b"\xff", b""] * 3),
        pa.array(["a\0b", "", "NA", "2024-01-01", "1,5", None]),
        pa.array(["x", "y"] * 3).dictionary_encode(),
        pa.array([[1], [], None] * 2),
        pa.array([{"a": 1}, {"a": None}] * 3),
    ]


def test_parquet(tmp_path):
    columns, parquet = arrow_columns(), pytest.importorskip("pyarrow.parquet")
    pa = pytest.importorskip("pyarrow")
    columns.append(pa.array([b"\xff", b"a"] * 3).view(pa.string()))
    index = json.dumps({"index_columns": ["b"], "columns": []})

    def files(rng, log):
        chosen, names = rng.choices(columns, k=3), [rng.choice(["a", "a", "b", "", " y"]), "b", "y"]
        notes = {"pandas": damaged_json(rng, log, index)} if rng.random() < 0.2 else None
        log.append(f"{names}: {[str(it.type) for it in chosen]}")
        frame = pa.table(chosen, names, metadata=notes)
        parquet.write_table(frame, file := io.BytesIO(), compression="none")
        content = file.getvalue()
        return {"a.parquet": damaged(rng, log, content) if rng.random() < 0.3 else content}

    fuzz(tmp_path, 150, files)


def test_data_frames():
    columns, pa = arrow_columns(), pytest.importorskip("pyarrow")
    kinds = [pa.table, pa.Table.to_pandas, pytest.importorskip("polars").from_arrow]
    pytest.importorskip("pandas")

    def case(rng, log):
        kind, places = rng.choice(kinds), rng.choices(range(len(columns)), k=3)
        log.append(f"{kind.__name__} of {[(n, str(columns[n].type)) for n in places]}")
        *inputs, y = (columns[n] for n in places)
        try:
            first, second = (kind(pa.table({"a": x, "b": range(6), "y": y})) for x in inputs)
        except Exception:  # that library has no such column
            return

        def read():
            dataset, model = data.load(first), cs.Model()
            with suppress(ValueError):  # as in `fuzz`
                model.preprocessing = dataset.preprocessing
            data.read_rows(second, model)

        accepts(read, "DataFrame", traced=False)

    campaign(150, case)


@pytest.mark.parametrize("unit", ["character", "word"])
def test_text(unit, tmp_path):
    def files(rng, log):
        content = "to be, or not to bé\n".encode(rng.choice(["utf-8", "utf-16", "cp1252"])) * 2
        return {"a.txt": rng.choice([damaged, gzipped])(rng, log, content, MARKS)}

    fuzz(tmp_path, 50, files, lambda folder: data.load(folder, window=4, unit=unit))


def picture(kind, mode):
    image, file, exif = Image.fromarray(X.reshape(8, 12)).convert(mode), io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    image.save(file, kind, **({"exif": exif} if mode == "RGB" else {}))
    return file.getvalue()


def test_image_folders(tmp_path):
    kinds = "JPEG L,JPEG RGB,PNG RGB,PNG LA,PNG P,BMP P,GIF P,TIFF F,TIFF RGB,WEBP RGB,PPM L"
    pictures = {kind: picture(*kind.split()) for kind in kinds.split(",")}
    Image.init()

    def files(rng, log):
        log.append(kind := rng.choice(list(pictures)))
        return {"a/1.png": pictures[kind], "b/1.png": damaged(rng, log, pictures[kind])}

    fuzz(tmp_path, 60, files)
