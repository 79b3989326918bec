"""The default model for tables, in Python and on the command line."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import callback, data, zoo
from cysinga._cli import main


@pytest.fixture
def sales(shop):
    return data.load(shop, target="sales", ignore=["level"]).split()


def test_it_stops_by_itself_and_keeps_its_best_epoch(rng):
    noise = data.Dataset(
        train=(rng.normal(size=(300, 5)), rng.integers(0, 2, 300)), class_names=["a", "b"]
    )
    net = zoo.tabular(noise)
    history = net.fit(*noise.train, validation=noise.train, verbose=False)
    best = min(history, key=lambda record: record["out_of_fold_loss"])
    assert len(history) < 40
    assert history[-1]["loss"] < 0.65 < best["out_of_fold_loss"]  # the folds have not been seen
    assert net.evaluate(*noise.train)["loss"] == pytest.approx(best["val_loss"])


def test_the_embedding_interpolates(sales):
    net = zoo.tabular(sales, members=2)
    embedding = net.body[0]
    embedding.pieces.set_value(np.random.default_rng(0).normal(size=embedding.pieces.shape))
    x = np.asarray(net.preprocessing(cs.tensor.from_numpy(sales.test[0])))
    found = np.asarray(embedding(cs.tensor.from_numpy(x)))[1, :, 0]
    starts, slopes = (np.asarray(it)[0, 0] for it in (embedding.starts, embedding.slopes))
    used, place = np.count_nonzero(slopes), embedding.width
    edges = np.append(starts[:used], starts[used - 1] + 1 / slopes[used - 1])
    heights = np.append(0, np.asarray(embedding.pieces)[0, :used, place].cumsum())
    line = x[:, 0] / np.sqrt(1 + x[:, 0] ** 2 / 9) * np.asarray(embedding.line)[0, 0, place]
    assert_allclose(
        found, np.interp(x[:, 0], edges, heights) - np.interp(0, edges, heights) + line, atol=1e-4
    )


def test_it_resumes_exactly(sales, tmp_path):
    class Crash(callback.Callback):
        def on_epoch_end(self, model, history):
            if len(history) == 3:
                raise InterruptedError

    def run(**options):
        cs.seed(0)
        net = zoo.tabular(sales, hidden=[8])
        net.fit(*sales.train, epochs=5, verbose=False, **options)
        return net.predict(sales.test[0])

    with pytest.raises(InterruptedError):
        run(checkpoint=tmp_path / "run.safetensors", callbacks=Crash())
    assert_array_equal(run(checkpoint=tmp_path / "run.safetensors", resume=True), run())


def test_it_is_replayed_and_takes_batches(sales):
    net = zoo.tabular(sales, hidden=[8])
    net.use_graph = True
    with np.testing.assert_no_warnings():
        net.fit(*sales.train, epochs=2, validation=0.2, sample_weight=np.arange(320), verbose=False)
    assert len(net.fit(data.Batches(*sales.train), epochs=2, verbose=False)) == 2


def test_the_command_line(shop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shop.drop(columns="sales").to_parquet("shop.parquet")
    assert main(["train", "--data", "shop.parquet", "--out", "run"]) == 0
    said = capsys.readouterr().out
    assert "model: tabular" in said
    assert "always the commonest class" in said
    assert main(["evaluate", "run", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert f"accuracy {results['accuracy']:.4f}" in said.split("validation: ")[-1]
    assert results["accuracy"] > 0.85 > results["baseline_accuracy"]
    assert main(["predict", "run", "shop.parquet", "--keep", "day"]) == 0
    assert main(["train", "--weights", "run", "--data", "shop.parquet", "--epochs", "1"]) == 0
    assert main(["train", "--out", "run", "--resume"]) == 0
    pytest.importorskip("onnxruntime")
    assert main(["export", "run"]) == 0
    ours, exported = cs.load("run/model.safetensors"), cs.onnx.load("run/model.onnx")
    assert_allclose(exported.predict(shop), ours.predict(shop), atol=1e-3)


@pytest.mark.parametrize("model", ["tabular", "mlp"])
def test_weights_on_the_command_line(tmp_path, monkeypatch, capsys, rng, model):
    monkeypatch.chdir(tmp_path)
    x = rng.normal(size=1500)
    is_rare = rng.random(1500) < 0.1 * (x > 0.5)
    rows = (
        f"{a:.4f},{40 if b else 1},{'fraud' if b else 'fine'}"
        for a, b in zip(x, is_rare, strict=True)
    )
    (tmp_path / "t.csv").write_text("\n".join(["x,cost,label", "0.1,1,", *rows]))

    def recall(*options):
        command = [
            "train",
            model,
            "--data",
            "t.csv",
            "--out",
            "run",
            "--overwrite",
            "--epochs",
            "4",
        ]
        assert main([*command, *options]) == 0
        warned = "--class-weight balanced" in capsys.readouterr().err
        assert main(["evaluate", "run", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["recall/fraud"], warned

    assert recall("--ignore", "cost") == (0, True)
    for options in (
        ["--sample-weight", "cost"],
        *(["--ignore", "cost", "--class-weight", it] for it in ("balanced", "fraud=40")),
    ):
        found, warned = recall(*options)
        assert found > 0.6
        assert not warned
    assert main(["train", "--data", "t.csv", "--class-weight", "Frod=2"]) != 0
    assert "'Frod', which is not among the classes" in capsys.readouterr().err
