"""Whatever a release saved opens whole in every later one.

Each folder here was written by the commit that it is named after, with `write_fixtures.py`. If one
of these tests fails, mend the library: users have such files, and cannot write them again.
"""

import json
import lzma
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from ranks import run_ranks

import cysinga as cs

HERE = Path(__file__).parent
sys.path.append(str(HERE))  # pickles of users' own classes name this module

import scenarios  # noqa: E402

EXPECTED = {
    file.parent.name: json.loads(lzma.decompress(file.read_bytes()))
    for file in sorted(HERE.glob("*/expected.json.xz"))
}

each_release = pytest.mark.parametrize("release", EXPECTED)


def each(section):
    cases = [(release, name) for release in EXPECTED for name in EXPECTED[release][section]]
    return pytest.mark.parametrize(("release", "name"), cases)


def assert_same(found, expected, where="", *, may_grow=False, atol=1e-5):
    """Numbers are close, as another instruction set rounds in another way."""
    if isinstance(expected, dict):
        assert isinstance(found, dict), where
        assert may_grow or found.keys() == expected.keys(), where
        for key, value in expected.items():
            grows = may_grow or key == "config"  # a layer may gain an argument
            assert_same(found[key], value, f"{where}/{key}", may_grow=grows, atol=atol)
    elif isinstance(expected, list) and not (expected and all(type(x) is float for x in expected)):
        assert len(found) == len(expected), where
        for place, value in enumerate(expected):
            assert_same(found[place], value, f"{where}/{place}", may_grow=may_grow, atol=atol)
    elif isinstance(expected, float | list):
        assert np.shape(found) == np.shape(expected), where
        assert_allclose(found, expected, rtol=1e-4, atol=atol, err_msg=where)
    else:
        assert found == expected, where


def assert_same_answers(model, source, expected):
    """A report may gain figures, and the last printed digit may differ."""
    assert_same(scenarios.answers(model, source), expected, may_grow=True, atol=2e-4)


def pickled(release, name):
    with zipfile.ZipFile(HERE / release / "pickles.zip") as archive:
        return archive.read(name)


@pytest.fixture
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / release))


def test_the_first_release_is_here():
    assert "4540958" in EXPECTED


@each("pickles")
def test_a_pickle_works_as_its_original_did(release, name, monkeypatch):
    monkeypatch.chdir(HERE / release)  # lazy images are read from there
    found = scenarios.use(name.partition("/")[0], pickle.loads(pickled(release, name)))
    assert_same(found, EXPECTED[release]["pickles"][name])


@each_release
def test_functions_classes_and_methods_pickled_by_reference(release):
    by_name = pickle.loads(pickled(release, "references"))
    assert [n for n, it in by_name.items() if pickle.loads(it) != scenarios.public(n)] == []


@each_release
def test_a_pickled_profile_prints(release):
    assert "(no layer) 2 " in " ".join(str(pickle.loads(pickled(release, "profile"))).split())


@each_release
def test_what_opens_a_pickled_gpu_is_found(release):
    # In a process of its own, since it loads the GPU's back end.
    code = "import pickle, sys; assert callable(pickle.load(sys.stdin.buffer))"
    subprocess.run([sys.executable, "-P", "-c", code], input=pickled(release, "gpu"), check=True)


@each("models")
def test_a_model_file_predicts_and_trains_on(release, name):
    path = HERE / release / "models" / name
    if path.suffix == ".onnx":
        pytest.importorskip("onnx")
    net = cs.onnx.load(path) if path.suffix == ".onnx" else cs.load(path)
    with np.load(path.with_suffix(".npz")) as samples:
        found = scenarios.use("file", [net, samples["x"], samples["y"]])
    assert_same(found, EXPECTED[release]["models"][name])


@each_release
def test_a_model_file_with_every_layer(release):
    found = scenarios.use("every_layer", [cs.load(HERE / release / "every-layer.safetensors")])
    assert_same(found, EXPECTED[release]["every layer"])


@each("checkpoints")
def test_a_checkpoint_resumes_to_the_uninterrupted_result(release, name, tmp_path):
    path = shutil.copy(HERE / release / f"checkpoints/{name}.safetensors", tmp_path)
    found = scenarios.train(scenarios.CHECKPOINTS[name], path, seed=1)
    assert_same(found, EXPECTED[release]["checkpoints"][name])


@each_release
def test_a_checkpoint_of_two_ranks_resumes(release, tmp_path):
    pytest.importorskip("mpi4py")
    path = shutil.copy(HERE / release / "checkpoints/two_ranks.safetensors", tmp_path)
    keys = " ".join(safetensors.numpy.load_file(path))
    assert "checkpoint/remainder/" in keys
    assert "checkpoint/outside/" in keys
    status, output = run_ranks(2, scenarios.__file__, path, 1, 0, folder=tmp_path)
    assert status == 0, output
    assert_same(json.loads((tmp_path / "outcome.json").read_bytes()), EXPECTED[release]["ranks"])


@each("runs")
@pytest.mark.usefixtures("in_a_copy")
def test_a_run_folder_answers_and_resumes(release, name):
    expected, folder = EXPECTED[release]["runs"][name], f"runs/{name}"
    assert_same_answers(folder, expected["source"], expected["answers"])
    printed = scenarios.command(f"train --out {folder} --resume")
    assert "epoch 2/4" not in printed
    assert "epoch 3/4" in printed
    assert_same(scenarios.results(folder), expected["results"])


@each("runs")
@pytest.mark.usefixtures("in_a_copy")
def test_the_commands_read_an_exported_run(release, name):
    pytest.importorskip("onnx")
    expected = EXPECTED[release]["runs"][name]
    assert_same_answers(f"models/run-{name}.onnx", expected["source"], expected["exported"])
