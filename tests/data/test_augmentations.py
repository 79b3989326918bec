import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import cysinga as cs
from cysinga import data
from cysinga.data import _augment
from cysinga.data._warp import warped


def one_batch(x, y, **options):
    return next(iter(data.Batches(x, y, len(x), shuffle=False, **options)))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_rotation_agrees_with_scipy(rng, dtype):
    images, draws = rng.integers(0, 256, (4, 2, 9, 13)).astype(dtype), rng.random(4)
    found = warped(images, _augment.rotation(draws, 170, images.shape))
    assert found.dtype == dtype
    for image, ours, angle in zip(images.astype(float), found, (2 * draws - 1) * 170, strict=True):
        expected = ndimage.rotate(image, -angle, (1, 2), False, order=1, mode="grid-constant")
        assert_allclose(ours, expected, atol=0.01 + 0.5 * dtype.startswith("u"))


def test_colour_jitter_is_three_blends(rng):
    images, draws = rng.random((5, 3, 4, 6)), rng.random((5, 3))
    saturation, contrast, brightness = (0.6 + 0.8 * draws).T[:, :, None, None, None]
    grey = np.einsum("nchw,c->nhw", images, [0.299, 0.587, 0.114])[:, None]
    expected = saturation * images + (1 - saturation) * grey
    expected = contrast * expected + (1 - contrast) * grey.mean((2, 3), keepdims=True)
    assert_allclose(_augment.jittered(images, draws, 0.4), brightness * expected, atol=1e-5)
    white = np.full((50, 1, 2, 2), 250, np.uint8)
    assert 100 < one_batch(white, np.zeros(50), color_jitter=0.5)[0].min() < 250  # none wraps round


MOVES = [{"flip": True}, {"pad_crop": 5}, {"scale_crop": 0.3}, {"rotate": 60}, {"cutmix": 1}]


@pytest.mark.parametrize(
    "options", [*MOVES, {key: it for each in MOVES for key, it in each.items()}]
)
@pytest.mark.parametrize("shape", [(8, 48, 64), (8, 1, 48, 64)])
def test_masks_move_with_their_images(rng, options, shape):
    masks = rng.integers(1, 5, (8, 3, 4)).repeat(16, 1).repeat(16, 2)
    images = (masks[:, None] * 50).astype(np.uint8)
    x, y = one_batch(images, masks.reshape(shape), mask_fill=-100, **options)
    assert y.shape == shape
    assert set(np.unique(y)) <= {-100, 1, 2, 3, 4}
    assert not np.array_equal(x, images)
    agree = x.reshape(shape) == 50 * y.clip(0)
    assert agree.mean() > (0.7 if options.keys() & {"scale_crop", "rotate"} else 0.9999)
    assert (x.reshape(shape) - 50 * y.clip(0)).std() < 12


@pytest.mark.parametrize("options", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.5, "cutmix": 1}])
def test_targets_are_mixed_as_their_images_are(options):
    labels = np.arange(30) % 3
    images = np.eye(3, dtype=np.float32)[labels][:, :, None, None] * np.ones((10, 12), np.float32)
    for x, y in data.Batches(images, labels, 6, **options):
        assert_allclose(x.mean((2, 3)), y, atol=1e-5)
    x, y = one_batch(images, labels[:, None] * 1.0, **options)
    assert_allclose(x.mean((2, 3)) @ [0, 1, 2], y[:, 0], atol=1e-5)
    assert (y % 1).any()


def test_shards_and_resumed_epochs_get_the_same_samples(rng):
    images, labels = rng.integers(0, 256, (20, 3, 8, 8), np.uint8), np.arange(20) % 4
    batches = data.Batches(images, labels, 7, rotate=20, color_jitter=0.2, mixup=1, cutmix=1)

    def epoch(*place):
        cs.seed(1)
        return [batch for _, batch in batches._shards(*place)]

    for whole, *halves in zip(epoch(0, 1)[1:], epoch(0, 2, 1), epoch(1, 2, 1), strict=True):
        for expected, *parts in zip(whole, *halves, strict=True):
            assert_array_equal(np.concatenate(parts), expected)


def test_what_cannot_be_mixed_or_filled():
    images, masks = np.zeros((4, 1, 5, 5), np.uint8), np.zeros((4, 5, 5), np.uint8)
    with pytest.raises(ValueError, match="blends class indices or floats"):
        data.Batches(images, masks, mixup=1)
    with pytest.raises(ValueError, match="cannot hold -100"):
        data.Batches(images, masks, rotate=5, mask_fill=-100)


def test_alternating_flips_show_each_image_both_ways():
    images = np.arange(80, dtype=np.float32).reshape(40, 1, 1, 2)
    batches = data.Batches(images, np.arange(40), 40, flip="alternating")

    def flipped():
        ((x, y),) = batches
        return set(y[x[:, 0, 0, 0] > x[:, 0, 0, 1]].tolist())

    first, second, third = flipped(), flipped(), flipped()
    assert first == third == set(range(40)) - second
    assert 10 < len(first) < 30
