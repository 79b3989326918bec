"""evaluate, predict, info and export."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import cysinga as cs
from cysinga import data, layer


def rows_of(result):
    return list(csv.DictReader(io.StringIO(result.out)))


def numbers(rows, name):
    return np.array([float(row[name]) for row in rows])


def test_images_get_class_names_and_probabilities(photos, run):
    run("train --data photos --epochs 12 --out run")
    shutil.copy("photos/=red/0.png", "+1.PNG")
    rows = rows_of(run("predict run --top 2 +1.PNG --csv photos/blue"))
    assert list(rows[0]) == ["file", "class", "probability", "class_2", "probability_2"]
    assert (rows[0]["file"], rows[0]["class"]) == ("'+1.PNG", "'=red")
    assert [row["class"] for row in rows[1:]] == ["blue"] * 10

    net = cs.load("run/model.safetensors")
    images = data.read_images([row["file"].lstrip("'") for row in rows], net)
    expected = np.sort(softmax(net.predict(images), axis=1))
    assert_allclose(numbers(rows, "probability"), expected[:, 2], rtol=1e-4)
    assert_allclose(numbers(rows, "probability_2"), expected[:, 1], rtol=1e-4)

    heading, line = run("predict run/model.safetensors +1.PNG").out.splitlines()
    assert line.split()[:2] == ["+1.PNG", "=red"]
    assert heading.index("class") == line.index("=red")

    run("export run --out net.onnx")
    theirs = rows_of(run("predict net.onnx +1.PNG photos/blue --csv"))
    assert [row["class"] for row in theirs] == [row["class"] for row in rows]
    assert_allclose(numbers(theirs, "probability"), expected[:, 2], rtol=1e-4)
    session = onnxruntime.InferenceSession("net.onnx")
    (outputs,) = session.run(None, {session.get_inputs()[0].name: images.astype(np.float32)})
    assert_allclose(outputs, net.predict(images), atol=1e-4)

    for model in ("run", "net.onnx"):
        results = json.loads(run(f"evaluate {model} --data photos --json").out)
        assert (results["samples"], results["accuracy"]) == (30, 1)
        assert "3: =red, blue, green $x$" in run(f"info {model}").out


def test_rows_get_numbers_in_the_targets_units(houses, run, refusal):
    run("train --data houses.csv --ignore size --epochs 25 --out run")
    run("export run")
    Path("new.csv").write_text("town;note;area\nEly;x;100,0\n\nAyr;y;50,5\n")
    for model in ("run", "run/model.onnx"):
        rows = rows_of(run(f"predict {model} new.csv --csv"))
        assert [row["row"] for row in rows] == ["1", "2"]
        assert_allclose(numbers(rows, "price"), [400_000, 151_500], rtol=0.1)
        errors = numbers(rows_of(run(f"predict {model} houses.csv --csv")), "price")
        results = json.loads(run(f"evaluate {model} --data houses.csv --json").out)
        assert results["mae"] == pytest.approx(abs(errors - houses["price"]).mean(), rel=1e-3)
    last = json.loads(Path("run/history.json").read_text())[-1]
    assert json.loads(run("evaluate run --json").out)["mae"] == pytest.approx(last["val_mae"])
    assert "town: Ayr, Ely" in run("info run").out
    assert "--top is for classes" in refusal("predict run new.csv --top 2")
    Path("new.csv").write_text("town,area\nEly,100\nAyr,\nEly,80\n")
    assert "'area' has no value in row 2" in run("predict run new.csv").err
    Path("new.csv").write_text("town,acres\nEly,100\n")
    assert "no column 'area'" in refusal("predict run new.csv")
    assert "--overwrite" in refusal("export run")


def test_text_in_csv_stays_text_and_negative_numbers_stay_numbers(run):
    net = cs.FeedForwardNet([layer.Linear(2, 6)])
    net.load_state_dict({"0.weight": np.zeros((6, 2)), "0.bias": -1 - np.arange(6.0)})
    net.save("numbers.safetensors")
    net.class_names = ["=1+1", "+a", "-b", "@c", "\t=d", 'e,"\r=f']
    net.save("classes.safetensors")
    Path("rows.csv").write_text("a,b\n1,2\n")
    (row,) = rows_of(run("predict classes.safetensors rows.csv --top 9 --csv"))
    assert list(row.values())[1::2] == ["'=1+1", "'+a", "'-b", "'@c", "'\t=d", 'e,"\r=f']
    (row,) = rows_of(run("predict numbers.safetensors rows.csv --csv"))
    assert row["output_0"] == "-1.0"
    assert len(run("predict classes.safetensors rows.csv --top 9").out.splitlines()) == 2


def test_arrays_in_any_usual_layout(run, refusal):
    run("train --epochs 1 --out run")
    x = data.load_digits().test[0][:5]
    expected = cs.load("run/model.safetensors").predict(x).argmax(1).astype(str).tolist()
    for array in (x, x[:, 0], x.transpose(0, 2, 3, 1), x[0], x[0, 0]):
        np.save("x.npy", array)
        classes = [row["class"] for row in rows_of(run("predict run x.npy --csv"))]
        assert classes == expected[: array.size // 64]
    np.savez("set.npz", x_train=x[:1], x_test=x, y_test=np.zeros(5))
    assert len(rows_of(run("predict run set.npz --csv"))) == 5
    np.save("x.npy", np.where(np.arange(5)[:, None, None, None] == 3, np.nan, x))
    assert "x.npy, row 4: " in refusal("predict run x.npy")
    np.save("x.npy", np.zeros(64))
    assert "samples is 1 x 8 x 8" in refusal("predict run x.npy")


def test_a_softmax_is_not_applied_twice(run):
    cs.seed(0)
    net, x = cs.FeedForwardNet([layer.Linear(4, 3), layer.Softmax()]), np.eye(4) * 5
    net.class_names = ["a", "b", "c"]
    net.save("net.safetensors")
    np.savez("set.npz", x=x, y=[0, 1, 2, 0])
    run("export net.safetensors")
    chances = net.predict(x)
    for model in ("net.safetensors", "net.onnx"):
        rows = rows_of(run(f"predict {model} set.npz --csv"))
        assert_allclose(numbers(rows, "probability"), chances.max(1), rtol=1e-4)
        loss = json.loads(run(f"evaluate {model} --data set.npz --json").out)["loss"]
        assert loss == pytest.approx(-np.log(chances[range(4), [0, 1, 2, 0]]).mean(), rel=1e-4)


def test_export_asks_for_a_size_only_if_the_file_has_none(run, refusal):
    cs.zoo.convnet().build((1, 3, 8, 8)).save("net.safetensors")
    assert "--input-shape" in refusal("export net.safetensors")
    assert "batch x 3 x 9 x 7" in run("export net.safetensors --input-shape 3x9x7").out
    assert "ends in .onnx" in refusal("export net.safetensors --out net.safetensors --overwrite")


def test_bare_weights_are_listed_but_not_used(pytorch_weights, refusal, run):
    assert "1000 x 512" in run(f"info {pytorch_weights}").out
    assert "--weights" in refusal(f"predict {pytorch_weights} x.png")


@pytest.mark.parametrize("command", ["evaluate", "predict", "info", "export"])
def test_files_that_are_not_models(command, refusal):
    assert "nowhere: No such file" in refusal(f"{command} nowhere")
    assert "no model.safetensors" in refusal(f"{command} .")
    for name in ("cut.safetensors", "cut.onnx"):
        Path(name).write_bytes(b"\x10\x00\x00")
        assert f"{name}: it is cut off" in refusal(f"{command} {name}")


def test_an_imported_model_keeps_its_columns(houses, run, refusal):
    run("train --data houses.csv --ignore size --epochs 1 --out run")
    run("export run")
    Path("new.csv").write_text("area,town\n100,Ely\n,Ayr\n")
    expected = numbers(rows_of(run("predict run new.csv --csv")), "price")
    model = cs.onnx.load("run/model.onnx")
    assert_allclose(model.predict(data.read_rows("new.csv", model)).ravel(), expected, 1e-5)
    model.save("again.safetensors")
    run("export again.safetensors")
    for name in ("run/model.onnx", "again.safetensors", "again.onnx"):
        assert_allclose(
            numbers(rows_of(run(f"predict {name} new.csv --csv")), "price"), expected, 1e-5
        )
    assert "inside its ONNX graph" in refusal("train --data houses.csv --weights again.safetensors")


def test_an_export_takes_float64_where_float32_would_blur_a_column(run):
    lines = [f"{1.7e9 + 7.5 * n},{'abc'[n % 3]},{'xy'[n > 20]}\n" for n in range(40)]
    Path("log.csv").write_text("".join(["time,kind,label\n", *lines]))
    run("train --data log.csv --epochs 1 --out run")
    assert "takes float64" in run("export run").out
    ours, theirs = (rows_of(run(f"predict {m} log.csv --csv")) for m in ("run", "run/model.onnx"))
    assert_allclose(numbers(theirs, "probability"), numbers(ours, "probability"), 1e-5)
