import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import data, layer, loss, opt
from cysinga._utils.prefetch import prefetched

EVERYTHING = {"scale_crop": 0.5, "pad_crop": 2, "flip": True, "cutout": 3}


@pytest.fixture
def images(rng):
    return rng.integers(1, 256, (300, 3, 6, 8), np.uint8)


def epoch(x, size=64, **options):
    parts = list(data.Batches(x, np.arange(len(x)), size, **options))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


@pytest.mark.parametrize(("count", "sizes"), [(1050, [100] * 10 + [50]), (7, [7])])
def test_every_sample_comes_once(count, sizes):
    batches = data.Batches(np.arange(count) * 2, np.arange(count), 100)
    assert (len(batches), [len(x) for x, _ in batches]) == (len(sizes), sizes)
    x, y = epoch(np.arange(count) * 2)
    assert_array_equal(x, y * 2)
    assert sorted(y) == list(range(count)) != list(y)
    assert list(epoch(np.arange(count), shuffle=False)[1]) == list(range(count))


def test_an_epoch_depends_on_the_seed_alone(images):
    original, runs = images.copy(), []
    for options in ({}, {"prefetch": 0}, {"size": 7}):
        cs.seed(5)
        runs.append(epoch(images[:40], **EVERYTHING, **options)[0])
    assert_array_equal(runs[1:], [runs[0]] * 2)
    assert not np.array_equal(runs[0], epoch(images[:40], **EVERYTHING)[0])
    assert_array_equal(images, original)


def test_the_seed_is_drawn_when_iteration_starts():
    batches = data.Batches(np.arange(50), np.arange(50), 50)
    started = iter(batches)
    cs.seed(0)
    assert_array_equal(next(iter(batches)), next(started))


def test_a_resumed_run_gets_the_same_batches(images, tmp_path):
    def weights(seed, epochs, file, **changes):
        cs.seed(seed)
        net = cs.FeedForwardNet([layer.Flatten(), layer.Linear(2)])
        net.compile(opt.SGD(lr=1e-5), loss.SoftmaxCrossEntropy())
        batches = data.Batches(images[:20], np.arange(20) % 2, 8, **EVERYTHING | changes)
        net.fit(batches, epochs=epochs, checkpoint=tmp_path / file, resume=True, verbose=False)
        return net.state_dict()["1.weight"]

    weights(0, 1, "broken")
    assert_array_equal(weights(9, 3, "broken"), weights(0, 3, "unbroken"))
    with pytest.raises(ValueError, match="data"):
        weights(0, 4, "broken", flip=False)


def test_shards_make_up_the_batches(images):
    batches, shards = data.Batches(images[:21], np.arange(21), 10, **EVERYTHING), []
    for index in range(3):
        cs.seed(1)
        shards.append(list(batches._shards(index, 3)))
    cs.seed(1)
    for (x, _), *parts in zip(batches, *shards, strict=True):
        for (size, (part, _)), expected in zip(parts, np.array_split(x, 3), strict=True):
            assert size == len(x)
            assert_array_equal(part, expected if len(expected) else x[:1])  # a stand-in


@pytest.mark.parametrize(
    ("width", "dtype"), [(8, "u1"), (6, "u1"), (7, "u1"), (8, "f4"), (5, "f8")]
)
def test_crops_and_flips_take_every_place(width, dtype, images):
    images = images[..., :width].astype(dtype)
    x, y = epoch(images, pad_crop=1, flip=True)
    padded, seen = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), []
    for top, left, step in np.ndindex(3, 3, 2):
        window = padded[y, :, top : top + 6, left : left + width][..., :: 1 - 2 * step]
        seen.append((window == x).all((1, 2, 3)).sum())
    assert (sum(seen), min(seen) > 4) == (len(images), True)


def test_cutout_fills_a_square_with_the_mean(rng):
    images = rng.normal(size=(200, 2, 6, 8)).astype(np.float32)
    x, _ = epoch(images, cutout=3, shuffle=False)
    changed = (x != images).all(1)
    assert set(changed.sum((1, 2))) == {4, 6, 9}
    assert_allclose(x[:, 1][changed], images[:, 1].mean(), atol=1e-6)


def test_scale_crop_magnifies_a_part():
    ramps = np.broadcast_to(np.indices((40, 60), np.float32), (100, 2, 40, 60))
    x, _ = epoch(ramps, scale_crop=0.3)
    down, across = (x[:, 0, 30, 5] - x[:, 0, 10, 5]) / 20, (x[:, 1, 5, 40] - x[:, 1, 5, 20]) / 20
    assert 0.299 < (down * across).min() < 0.35 < 0.95 < (down * across).max() < 1.001
    assert 0.749 < (down / across).min() < 0.85 < 1.2 < (down / across).max() < 1.334


def test_a_lazy_source_is_read_a_few_batches_ahead():
    class Source:
        shape, dtype, read = (10**6, 2), np.dtype(np.float32), 0

        def __len__(self):
            return self.shape[0]

        def __getitem__(self, rows):
            self.read += len(rows)
            return np.c_[rows, rows].astype(self.dtype)

    source, threads = Source(), threading.active_count()
    for x, y in data.Batches(source, np.arange(10**6), 10):
        assert_array_equal(x[:, 0], y)
        break
    assert (source.read <= 30, threading.active_count()) == (True, threads)


def test_prefetching_passes_on_an_error_after_the_items_before_it():
    items, threads = prefetched((1 / n for n in (1, 2, 0, 4)), 3), threading.active_count()
    assert [next(items), next(items)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((4, 3, 5, 5), (3,), "a row for each sample"),
        ((4, 25), (4,), "augmentation needs"),
        ((4, 8, 8, 3), (4,), "augmentation needs"),
        ((4, 3, 5, 5), (4, 6, 5), "would not move"),
    ],
)
def test_mistakes_are_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        data.Batches(np.zeros(x), np.zeros(y), flip=True)


class Recycling:
    """Gives every batch in the same memory."""

    def __init__(self, rows):
        self.rows, self.shape, self.dtype, self.held = rows, rows.shape, rows.dtype, rows.copy()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        count = len(self.rows[index])
        self.held[:count] = self.rows[index]
        return self.held[:count]


def test_a_source_may_reuse_its_memory():
    rows = np.arange(60, dtype=np.float32).reshape(30, 2)
    batches = list(data.Batches(Recycling(rows), Recycling(rows), 4, shuffle=False))
    for column in zip(*batches, strict=True):
        assert np.array_equal(np.concatenate(column), rows)
    net = cs.FeedForwardNet([cs.layer.ReLU()])
    assert np.array_equal(net.predict(Recycling(rows), batch_size=2), rows)
