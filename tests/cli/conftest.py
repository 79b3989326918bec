import os
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import cysinga as cs
from cysinga import zoo
from cysinga._cli import main

COLOURS = {"=red": (200, 40, 40), "blue": (40, 40, 200), "green $x$": (40, 200, 40)}


class Result(NamedTuple):
    out: str
    err: str


def words_of(line):
    return shlex.split(line.replace(os.sep, "/"))  # a backslash would escape


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "pictures" not in request.node.name:  # drawing takes longer than these runs train
        monkeypatch.setattr("cysinga._cli.train._draw", lambda *_: None)


@pytest.fixture
def run(capsys):
    """A function that runs a command line, and checks that it succeeds."""

    def run(line):
        capsys.readouterr()
        status = main(words_of(line))
        result = Result(*capsys.readouterr())
        assert status == 0, result.err
        return result

    return run


@pytest.fixture
def refusal(capsys):
    """A function that runs a command line that must fail, and gives its one line."""

    def refusal(line):
        capsys.readouterr()
        try:
            status = main(words_of(line))
        except SystemExit as stop:
            status = stop.code
        assert status in (1, 2)
        (message,) = (s for s in capsys.readouterr().err.splitlines() if "warning:" not in s)
        return message

    return refusal


@pytest.fixture
def make_photos():
    """A function that writes noisy pictures of mixed sizes, in a folder for each colour."""

    def make(root="photos", colours=COLOURS, count=10):
        rng = np.random.default_rng(0)
        for name, colour in colours.items():
            Path(root, name).mkdir(parents=True)
            for number in range(count):
                pixels = rng.normal(colour, 20, (16 + number % 3, 20, 3)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(Path(root, name, f"{number}.png"))

    return make


@pytest.fixture
def photos(make_photos):
    make_photos()


@pytest.fixture
def houses():
    """houses.csv, whose `size` class follows the area, and its `price` that and the town."""
    rng = np.random.default_rng(0)
    areas, towns = rng.uniform(30, 200, 200).round(1), rng.choice(["Ayr", "Ely"], 200)
    prices = (3000 * areas + 100_000 * (towns == "Ely")).round()
    sizes = np.where(areas < 100, "-small", "@large")
    rows = (",".join(map(str, row)) for row in zip(areas, towns, sizes, prices, strict=True))
    Path("houses.csv").write_text("\n".join(["area,town,size,price", *rows]) + "\n")
    return {"area": areas, "town": towns, "size": sizes, "price": prices}


@pytest.fixture(scope="session")
def pytorch_weights(tmp_path_factory):
    """A ResNet-18 of 1000 classes, in a file with nothing but its tensors."""
    cs.seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    state = zoo.resnet18().state_dict()
    save_file({name: np.array(t, order="C") for name, t in state.items()}, path)
    return path
