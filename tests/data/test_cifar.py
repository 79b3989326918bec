"""CIFAR-10 and CIFAR-100 in each edition, and the download."""

import functools
import hashlib
import http.server
import os
import pickle
import struct
import tarfile
import threading

import numpy as np
import platformdirs
import pytest
from numpy.testing import assert_array_equal

from cysinga import data
from cysinga.data import _cifar

Y = np.array([2, 0, 1, 1, 0, 2])


@pytest.fixture
def x(rng):
    return rng.integers(0, 256, (6, 3, 32, 32), np.uint8)


def test_cifar_records_are_read_byte_for_byte(cifar_folder):
    cifar = data.load_cifar10(cifar_folder)
    for (x, y), pattern in ((cifar.train, "data_batch_?.bin"), (cifar.test, "test_batch.bin")):
        content = b"".join(file.read_bytes() for file in sorted(cifar_folder.glob(pattern)))
        assert b"".join(bytes([n]) + x[i].tobytes() for i, n in enumerate(y)) == content
    assert cifar.class_names == list("abcdefghij")


def test_cifar_pixels_are_unsigned_and_in_planes(cifar_folder):
    """SINGA once read 200 as -56."""
    record = bytearray(3073)
    record[1 + 2 * 1024 + 5 * 32 + 7] = 200
    (cifar_folder / "test_batch.bin").write_bytes(record)
    images, _ = data.load_cifar10(cifar_folder.parent).test
    assert images.dtype == np.uint8
    assert images[0, 2, 5, 7] == images.sum() == 200


def test_class_names_as_windows_saves_them_or_absent(cifar_folder):
    names = cifar_folder / "batches.meta.txt"
    names.write_bytes(" \r\n".join("abcdefghij").encode("utf-8-sig"))
    assert data.load_cifar10(cifar_folder).class_names == list("abcdefghij")
    names.unlink()
    assert data.load_cifar10(cifar_folder).class_names[::9] == ["airplane", "truck"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data_batch_3.bin", bytes(5000), "data_batch_3.bin: it is cut off"),
        ("test_batch.bin", b"", "test_batch.bin: it is cut off"),
        ("test_batch.bin", bytes(3073) + b"\n" * 3073, "test_batch.bin: image 2 has label 10"),
        ("batches.meta.txt", b"cat\ndog\n", "batches.meta.txt: expected ten"),
        ("batches.meta.txt", "cat".encode("utf-16"), "batches.meta.txt: it is not UTF-8"),
    ],
    ids=["mid-record", "empty", "label", "names", "encoding"],
)
def test_damaged_files_are_named(name, content, message, cifar_folder):
    (cifar_folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.load_cifar10(cifar_folder)


def test_a_batch_cut_between_two_images(cifar_folder):
    with open(cifar_folder / "data_batch_1.bin", "wb") as file:
        file.truncate(10_000 * 3073)
    with pytest.raises(ValueError, match=r"data_batch_2\.bin: it is cut off after 20 of 10000"):
        data.load_cifar10(cifar_folder)


def test_missing_files_are_named(cifar_folder):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        data.load_cifar10(cifar_folder / "nowhere")
    with pytest.raises(NotADirectoryError, match="expected a folder"):
        data.load_cifar10(cifar_folder / "test_batch.bin")
    (cifar_folder / "data_batch_1.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"data_batch_1\.bin"):
        data.load_cifar10(cifar_folder)


def python_2_pickle(pixels, labels):
    """As in the official files: every string is Python 2's, of bytes."""

    def text(content):
        return b"T" + struct.pack("<i", len(content)) + content

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    )
    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNNK\0K\0K\0tb"
    state = b"(K\1K%cM\0\x0c\x86" % len(pixels) + dtype + b"\x89" + text(pixels.tobytes()) + b"tb"
    listed = b"](" + b"".join(b"K%c" % label for label in labels.tolist()) + b"e"
    return b"\x80\2}(" + text(b"data") + array + state + text(b"labels") + listed + b"u."


@pytest.mark.parametrize("protocol", ["python 2", 2, 4, 5])
def test_cifar10_python_edition(protocol, x, tmp_path):
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for n, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        pixels, labels = x[n : n + 1].reshape(1, -1), Y[n : n + 1]
        if protocol == "python 2":
            content = python_2_pickle(pixels, labels)
        else:
            content = pickle.dumps({b"data": pixels, "labels": list(labels)}, protocol)
        (folder / name).write_bytes(content)
    (folder / "batches.meta").write_bytes(pickle.dumps({b"label_names": list("abcdefghij")}))
    with tarfile.open(archive := tmp_path / "cifar.tar.gz", "w:gz") as tar:
        tar.add(folder, folder.name)
    for found in (data.load_cifar10(folder), data.load(tmp_path), data.load(archive)):
        for ours, expected in zip(
            found.train + found.test, (x[:5], Y[:5], x[5:], Y[5:]), strict=True
        ):
            assert_array_equal(ours, expected, strict=True)
        assert found.class_names == list("abcdefghij")
    archive.write_bytes(archive.read_bytes()[:-4000])
    with pytest.raises(ValueError, match=r"cifar\.tar\.gz: it is damaged or cut off"):
        data.load(archive)


def test_a_pickle_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(ValueError, match=r"data_batch_1: .*mkdir, which could run code"):
        data.load_cifar10(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("pickled", [False, True])
def test_cifar100(pickled, x, tmp_path):
    pixels, coarse, fine = x.reshape(6, -1), Y + 17, Y + 97
    names = {"coarse": [f"c{n}" for n in range(20)], "fine": [f"f{n}" for n in range(100)]}
    if pickled:
        batch = {"data": pixels, "coarse_labels": coarse.tolist(), "fine_labels": fine.tolist()}
        meta = {f"{kind}_label_names": listed for kind, listed in names.items()}
        files = {
            "train": pickle.dumps(batch),
            "test": pickle.dumps(batch),
            "meta": pickle.dumps(meta),
        }
    else:
        files = dict.fromkeys(
            ["train.bin", "test.bin"], np.uint8(np.c_[coarse, fine, pixels]).tobytes()
        )
        files |= {f"{kind}_label_names.txt": "\n".join(v).encode() for kind, v in names.items()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    by_fine, by_coarse = data.load(tmp_path), data.load_cifar100(tmp_path, coarse=True)
    assert_array_equal(by_fine.test[0], x)
    assert_array_equal([by_fine.train[1], by_coarse.train[1]], [fine, coarse])
    assert (by_fine.class_names, by_coarse.class_names) == (names["fine"], names["coarse"])
    with pytest.raises(FileNotFoundError, match="does not hold CIFAR-10,"):
        data.load_cifar10(tmp_path)


class ArchiveHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        asked = self.headers.get("Range", "") if self.server.has_ranges else ""
        start = self.server.start = int(asked.strip("bytes=-") or 0)
        self.send_response(206 if start else self.server.status)
        self.send_header("Content-Length", self.server.length - start)
        self.end_headers()
        self.wfile.write(self.server.body[start:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(cifar_folder, tmp_path, monkeypatch):
    """Stands in for CIFAR-10's host on loopback, with an empty cache."""
    with tarfile.open(tmp_path / "archive", "w:gz", compresslevel=1) as archive:
        archive.add(cifar_folder, cifar_folder.name)
        archive.add(cifar_folder / "batches.meta.txt", "../stray")
    with http.server.HTTPServer(("127.0.0.1", 0), ArchiveHandler) as host:
        host.body, host.cache = (tmp_path / "archive").read_bytes(), tmp_path / "cache"
        host.requests, host.status, host.length, host.has_ranges = 0, 200, len(host.body), True
        monkeypatch.setattr(_cifar, "_URL", f"http://127.0.0.1:{host.server_port}/cifar.tar.gz")
        monkeypatch.setattr(_cifar, "_SHA256", hashlib.sha256(host.body).hexdigest())
        monkeypatch.setattr(platformdirs, "user_cache_path", lambda _: host.cache)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=functools.partial(host.serve_forever, 0.01)).start()
        yield host
        host.shutdown()


def test_cifar_is_downloaded_once(server, cifar_folder):
    for _ in range(2):
        assert_array_equal(data.load_cifar10().train[0], data.load_cifar10(cifar_folder).train[0])
    assert server.requests == 1
    assert [path.name for path in server.cache.iterdir()] == [cifar_folder.name]
    (server.cache / cifar_folder.name / "test_batch.bin").unlink()
    assert len(data.load_cifar10().test[0]) == 20


@pytest.mark.parametrize(
    ("status", "damage", "message"),
    [
        (200, lambda body: body[::-1], "SHA-256"),
        (404, lambda body: b"", "Not Found"),
    ],
)
def test_a_bad_download_leaves_nothing_and_can_be_retried(status, damage, message, server):
    body = server.body
    server.status, server.body = status, damage(body)
    with pytest.raises(OSError, match=f"cifar.tar.gz: .*{message}"):
        data.load_cifar10()
    assert not [path for path in server.cache.rglob("*") if path.is_file()]
    server.status, server.body = 200, body
    assert len(data.load_cifar10().train[0]) == 100


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_goes_on_if_the_server_can(has_ranges, server):
    body, server.has_ranges = server.body, has_ranges
    for end in (1000, 5000):
        server.body = body[:end]
        with pytest.raises(OSError, match=f"cut off after {end} of {len(body)} .*goes on"):
            data.load_cifar10()
    server.body = body
    assert len(data.load_cifar10().train[0]) == 100
    assert server.start == 5000 * has_ranges
    assert len(list(server.cache.iterdir())) == 1
