import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import cysinga as cs
from cysinga import data, layer, tensor
from cysinga.data import _images


@pytest.fixture
def put(tmp_path):
    def put(name, image=None, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(image, bytes):
            (tmp_path / name).write_bytes(image)
        else:
            image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
            (image or Image.new("RGB", (6, 4), "red")).save(tmp_path / name, **options)
        return tmp_path / name

    return put


def model_with(**settings):
    net = cs.FeedForwardNet([layer.Flatten()])
    net.preprocessing = cs.Preprocessing(**settings)
    return net


def test_folders_as_people_keep_them(put, tmp_path):
    for name in ["dog/IMG_1.JPG", "cat/b.png", "cat/2023/a.webp", ".ipynb_checkpoints/c.png"]:
        put(name)
    for name in [".DS_Store", "cat/._b.png", "dog/Thumbs.db", "notes/a.txt", "__MACOSX/a.png"]:
        put(name, b"not an image")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path / "cat")
    album = data.load(tmp_path)
    assert (album.class_names, album.test) == (["cat", "dog"], None)
    assert (album.train[0].shape, album.train[0].dtype) == ((3, 3, 4, 6), np.uint8)
    assert_array_equal(album.train[1], [0, 0, 1])


def test_parts(put, tmp_path):
    for name in ["Train/a/1.png", "Train/b/1.png", "val/b/1.png"]:
        put(f"archive/{name}")
    assert_array_equal(data.load(tmp_path).test[1], [1])
    put("archive/test/1.png")
    with pytest.warns(data.DataWarning, match="test: left out, as its images are not in folders"):
        assert data.load(tmp_path).validation is None
    (tmp_path / "archive/test/1.png").unlink()
    put("archive/test/a/1.png")
    album = data.load(tmp_path)
    assert (list(album.test[1]), list(album.validation[1])) == ([0], [1])
    put("archive/test/c/1.png")
    with pytest.raises(ValueError, match="the test part has a class 'c'"):
        data.load(tmp_path)


def test_a_class_may_be_named_train(put, tmp_path):
    put("bus/1.png"), put("train/1.png")
    assert data.load(tmp_path).class_names == ["bus", "train"]
    put("train/steam/1.png")
    assert list(data.load(tmp_path).train[1]) == [0, 1, 1]


def test_images_that_are_left_out_are_reported(put, tmp_path):
    put("loose.png")
    with pytest.raises(ValueError, match="its images are not in folders"):
        data.load(tmp_path)
    put("a/1.png"), put("a/IMG_2.HEIC", b"")
    with pytest.warns(data.DataWarning) as caught:
        data.load(tmp_path)
    assert ["IMG_2.HEIC" in str(caught[0].message), "loose" in str(caught[1].message)] == [True] * 2


def palette(**info):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (9, 5), 77), [77] * 3),
        ("bits.bmp", Image.new("1", (4, 4), 1), [255] * 3),
        ("palette.gif", palette(), [10, 20, 30]),
        ("clear.png", palette(transparency=1), [255] * 3),
        ("alpha.png", Image.new("RGBA", (4, 7), (255, 0, 0, 102)), [255, 153, 153]),
        ("grey-alpha.png", Image.new("LA", (4, 4), (0, 102)), [153] * 3),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), [0, 255, 255]),
        ("deep.png", np.full((4, 4), 100 * 257, np.uint16), [100] * 3),
        ("deep.tif", np.full((4, 4), 100 * 257, ">u2"), [100] * 3),
        ("real.tif", np.full((4, 4), 0.2, np.float32), [51] * 3),
        ("large.jpg", Image.new("RGB", (403, 301), (0, 128, 255)), [0, 128, 255]),
    ],
)
def test_every_mode_becomes_rgb(name, image, colour, put):
    (pixels,) = data.read_images(put(name, image), model_with(resize=4, crop=4, channels=3))
    assert_allclose(pixels.reshape(3, 16).T, [colour] * 16, atol=1)


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(ending, orientation, turns, put, tmp_path):
    upright, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    upright[:8, :8], exif[0x0112] = 255, orientation
    put(f"a/1.{ending}", np.rot90(upright, turns), exif=exif, lossless=True)
    assert_allclose(data.load_images(tmp_path, channels=1).train[0][0, 0], upright, atol=3)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("progressive", [False, True])
def test_small_jpegs_are_decoded_as_pillow_does(mode, progressive, put, rng):
    image = Image.fromarray(rng.integers(0, 256, (13, 21, 3), np.uint8)).convert(mode)
    file = put("1.jpg", image, progressive=progressive)
    for channels, wanted in ((1, "L"), (3, "RGB")):
        (found,) = data.read_images(file, model_with(resize=(13, 21), channels=channels))
        with Image.open(file) as peer:
            assert_array_equal(found.transpose(1, 2, 0), np.atleast_3d(peer.convert(wanted)))


def test_default_size_and_channels(put, tmp_path):
    put("a/0.png", Image.new("L", (896, 224)))
    assert data.load_images(tmp_path).train[0].shape == (1, 1, 112, 448)
    put("a/1.png", Image.new("L", (30, 50))), put("b/2.png", Image.new("RGB", (20, 9)))
    assert data.load_images(tmp_path).train[0].shape == (3, 3, 30, 30)
    assert data.load(tmp_path, size=(5, 7), channels=1).train[0].shape == (3, 1, 5, 7)


@pytest.mark.parametrize("ending", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_a_broken_image_is_named(ending, kept, put, tmp_path, rng):
    content = put(f"a/good.{ending}", rng.integers(0, 256, (32, 32, 3), np.uint8)).read_bytes()
    put(f"b/bad.{ending}", content[: int(kept * len(content))])
    with pytest.raises(ValueError, match=rf"bad\.{ending}: "):
        data.load_images(tmp_path, size=32)


def test_values_with_no_known_range_are_refused(put):
    with pytest.raises(ValueError, match=r"1\.tif: .* from 300 to 300, outside 0 to 1"):
        data.read_images(put("1.tif", np.full((2, 2), 300, np.float32)), model_with())


def test_lazy_and_threaded_reading_give_the_same(put, tmp_path, rng, monkeypatch):
    for number in range(36):
        put(f"{number % 2}/{number}.bmp", rng.integers(0, 256, (60, 50 + number, 3), np.uint8))
    whole = data.load_images(tmp_path, size=8)
    cs.set_num_threads(2)
    monkeypatch.setattr(_images, "fits_in_memory", lambda _: False)
    lazy = data.load_images(tmp_path, size=8)
    assert not isinstance(lazy.train[0], np.ndarray)
    for rows in (slice(None), slice(30, 99, 2), np.array([5, -1, 5]), 3, slice(0, 0)):
        assert_array_equal(lazy.train[0][rows], whole.train[0][rows], strict=True)
    assert_array_equal(lazy.split().test[0], whole.split().test[0])
    assert_array_equal(lazy.preprocessing.mean, whole.preprocessing.mean)
    with pytest.raises(IndexError, match="36 is out of range"):
        lazy.train[0][[36]]


@pytest.mark.parametrize("shape", [(50, 81, 3), (70, 41, 3), (12, 20, 3), (28, 28, 3)])
def test_files_and_arrays_are_framed_alike(shape, put, rng):
    pixels = rng.integers(0, 256, shape, np.uint8)
    net = model_with(resize=32, crop=28, channels=3)
    from_array = net.preprocessing(tensor.from_numpy(pixels.transpose(2, 0, 1)[None]))
    from_file = data.read_images([put("1.png", pixels)], net)
    assert_allclose(from_file, from_array, atol=1.1)
    assert_array_equal(net.predict(from_file), from_file.reshape(1, -1))


def test_a_saved_model_reads_new_images(put, tmp_path, rng):
    for name in ("a/1.png", "b/1.png"):
        put(f"photos/{name}", rng.integers(0, 256, (6, 6), np.uint8))
    album = data.load(tmp_path / "photos")
    net = cs.FeedForwardNet([layer.Flatten()])
    net.preprocessing = album.preprocessing
    net.build((1, 1, 6, 6)).save(tmp_path / "model")
    loaded = cs.load(tmp_path / "model")
    scaled = loaded.predict(album.train[0])
    assert_allclose([scaled.mean(), scaled.std()], [0, 1], atol=1e-5)
    red = put("new/b/red.png", Image.new("RGB", (40, 9), "red"))
    assert_array_equal(data.read_images(red, loaded), np.full((1, 1, 6, 6), 76))
    new = data.load(tmp_path / "new", preprocessing=loaded.preprocessing, class_names=["a", "b"])
    assert (new.train[0].shape, list(new.train[1])) == ((1, 1, 6, 6), [1])


def test_a_model_that_names_no_size(put):
    files = [put("1.png"), put("2.png", Image.new("RGB", (5, 5)))]
    assert data.read_images(files, model_with(mean=np.zeros((1, 2, 3)))).shape == (2, 1, 2, 3)
    grey = cs.FeedForwardNet([layer.Conv2d(1, 2, 3)])
    assert data.read_images(files[0], grey).shape == (1, 1, 4, 6)
    with pytest.raises(ValueError, match=r"2\.png: its size is \(5, 5\)"):
        data.read_images(files, grey)


@pytest.mark.posix
def test_a_link_to_the_top_brings_no_other_class_in(put, tmp_path):
    put("a/1.png"), put("b/1.png")
    (tmp_path / "b/top").symlink_to(tmp_path)
    assert list(data.load(tmp_path).train[1]) == [0, 1]


def test_parts_inside_the_classes(put, tmp_path):
    for name in ["a/train/1.png", "a/test/1.png", "b/train/1.png", "b/train/2.png"]:
        put(name)
    album = data.load(tmp_path)
    assert (list(album.train[1]), list(album.test[1])) == ([0, 1, 1], [0])


def test_held_out_parts_are_not_taken_for_classes(put, tmp_path):
    put("val/a/1.png"), put("test/unknown/1.png")
    with pytest.raises(ValueError, match="but no train"):
        data.load(tmp_path)
    put("train/a/1.png")
    with pytest.warns(data.DataWarning, match="left out the test part"):
        assert list(data.load(tmp_path).test[1]) == [0]


def test_classes_match_across_spellings(put, tmp_path):
    put("train/Cafe\u0301/1.png"), put("train/Bar/1.png"), put("test/caf\u00e9/1.png")
    album = data.load(tmp_path)
    assert (album.class_names, list(album.test[1])) == (["Bar", "Caf\u00e9"], [1])


@pytest.mark.posix
def test_a_class_that_is_gone_is_reported(put, tmp_path):
    put("a/1.png")
    (tmp_path / "b").mkdir()
    (tmp_path / "c").symlink_to(tmp_path / "unmounted")
    with pytest.warns(data.DataWarning, match="an empty folder or a broken link") as caught:
        data.load(tmp_path)
    assert len(caught) == 2


def test_all_broken_images_are_named_at_once(put, tmp_path):
    put("a/0.jpg", b""), put("a/1.png"), put("b/2.jpg", b"<html>")
    with pytest.raises(ValueError, match=r"2 images cannot be read:\n.*0\.jpg.*\n.*2\.jpg"):
        data.load(tmp_path)


def test_twelve_bits_in_sixteen_do_not_go_dark_unnoticed(put):
    with pytest.warns(data.DataWarning, match="at most 12 bits"):
        data.read_images(put("1.png", np.full((2, 2), 4000, np.uint16)), model_with())


def test_the_bits_that_a_folder_uses_are_kept_with_the_model(put, tmp_path):
    put("scans/a/1.png", np.uint16([[0, 400]])), put("scans/b/1.tif", np.uint16([[4, 1023]]))
    scans, net = data.load(tmp_path / "scans"), model_with()
    assert scans.train[0].ravel().tolist() == [0, 100, 1, 255]
    net.preprocessing = scans.preprocessing
    net.save(tmp_path / "net")
    with pytest.warns(data.DataWarning, match="above the model's 1023"):
        new = data.read_images(put("2.png", np.uint16([[400, 5000]])), cs.load(tmp_path / "net"))
    assert new.ravel().tolist() == [100, 255]


def test_a_given_preprocessing_reads_a_folder_as_it_reads_new_images(put, tmp_path):
    file, net = put("scans/a/1.png", np.uint16([[0, 400]])), model_with(channels=1)
    with pytest.warns(data.DataWarning, match="at most 12 bits"):
        folder = data.load_images(tmp_path / "scans", preprocessing=net.preprocessing).train[0]
    with pytest.warns(data.DataWarning, match="at most 12 bits"):
        assert folder.tolist() == data.read_images(file, net).tolist()


def test_what_does_not_show_is_said(put):
    stroke = np.uint8([[[255, 255], [0, 0]]])
    with pytest.warns(data.DataWarning, match="white and transparent"):
        data.read_images(put("stroke.png", stroke), model_with())
    film = put("film.gif", save_all=True, append_images=[Image.new("RGB", (6, 4), "blue")])
    with pytest.warns(data.DataWarning, match="several pages or frames"):
        data.read_images(film, model_with())
    with pytest.raises(ValueError, match="a kind of TIFF that cannot be read"):  # of float colours
        data.read_images(put("odd.tif", tiffinfo={339: 3}), model_with())


@pytest.mark.parametrize("size", [(5, 7), (23, 31)])
def test_bicubic_resizing_is_pillows(size, put, rng):
    pixels = rng.integers(60, 200, (12, 16), np.uint8)
    model = model_with(resize=size, interpolation="bicubic")
    expected = Image.fromarray(pixels.astype("f")).resize(size[::-1], Image.Resampling.BICUBIC)
    assert_allclose(model.predict(pixels[None, None])[0], np.ravel(expected), atol=1e-3)
    assert_allclose(data.read_images(put("1.png", pixels), model)[0, 0], expected, atol=1.2)
