"""Starting from trained weights."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import cysinga as cs

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tuning.py"


def weights_in(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_pytorch_weights_get_imagenets_inputs_and_a_new_classifier(pytorch_weights, photos, run):
    line = f"train --weights {pytorch_weights} --data photos --image-size 28 --epochs 1 --out run"
    out, _ = run(f"{line} --freeze")
    assert "model: resnet18" in out
    assert "replaced the classifier, which had 1,000 other outputs, for 3 classes" in out
    before, after = load_file(pytorch_weights), weights_in("run")
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert sorted(changed) == ["fc.bias", "fc.weight"]
    assert cs.load("run/model.safetensors").fc.weight.lr_mult == 1
    framing = cs.load("run/model.safetensors").preprocessing
    assert (framing.resize, framing.crop) == ((32, 32), (28, 28))
    assert_allclose(framing.mean / 255, [0.485, 0.456, 0.406])
    assert_allclose(1 / framing.scale / 255, [0.229, 0.224, 0.225])


def test_weights_of_another_net_are_refused(pytorch_weights, photos, houses, refusal):
    assert "conv1.weight" in refusal(f"train convnet --weights {pytorch_weights} --data photos")
    assert "houses.csv" in refusal(f"train --weights {pytorch_weights} --data houses.csv")
    assert "not a safetensors file" in refusal("train --weights houses.csv --data photos")


def test_the_classifier_is_kept_only_for_the_same_classes(photos, make_photos, run):
    run("train --data photos --epochs 1 --out first")
    net = cs.load("first/model.safetensors")
    net.class_names = net.class_names[::-1]
    net.save("reversed.safetensors")
    out, _ = run("train --weights reversed.safetensors --data photos --epochs 15 --out same")
    assert "kept the classifier" in out
    assert cs.load("same/model.safetensors").class_names == net.class_names
    assert_array_equal(weights_in("same")["1.running_var"], weights_in("first")["1.running_var"])
    assert "blue" in run("predict same photos/blue/0.png").out.split()

    make_photos("greys", {"black": (0, 0, 0), "grey": (128, 128, 128), "white": (255, 255, 255)})
    for place, model in enumerate(("", "convnet")):
        out, _ = run(
            f"train {model} --weights first --data greys --freeze --epochs 1 --out {place}"
        )
        assert "replaced the classifier" in out
        assert_array_equal(weights_in(str(place))["0.weight"], weights_in("first")["0.weight"])
        tuned = cs.load(f"{place}/model.safetensors")
        assert tuned.class_names == ["black", "grey", "white"]
        assert_array_equal(tuned.preprocessing.mean, net.preprocessing.mean)


def test_a_table_model_keeps_its_columns_and_may_change_its_target(houses, run, refusal):
    run("train --data houses.csv --ignore size --epochs 1 --out first")
    assert "model's inputs" in refusal("train --weights first --data houses.csv --target town")
    assert "kept the classifier" in run("train --weights first --data houses.csv --epochs 1").out
    again = "train --weights first --data houses.csv --target size --epochs 1 --out second"
    assert "replaced the classifier" in run(again).out
    net = cs.load("second/model.safetensors")
    assert (net.class_names, net.preprocessing.target_mean) == (["-small", "@large"], None)
    assert "resuming" in run("train --out second --resume").out


def test_a_small_net_learns_new_classes_by_default(run):
    x, y = cs.data.load_digits().train
    np.savez("low", x=x[y < 5][:300], y=y[y < 5][:300])
    np.savez("high", x=x[y > 4][:200], y=y[y > 4][:200] - 5)
    run("train mlp --data low.npz --epochs 10 --out low")
    run("train --data high.npz --weights low --out high")
    assert json.loads(Path("high/history.json").read_text())[-1]["val_accuracy"] > 0.8


def test_the_example(pytorch_weights, photos):
    main = runpy.run_path(str(EXAMPLE))["main"]
    accuracy = main(pytorch_weights, "photos", "tuned.safetensors", epochs=1, size=16)
    tuned = load_file("tuned.safetensors")
    net = cs.load("tuned.safetensors")
    held_out = cs.data.load_images("photos", preprocessing=net.preprocessing).split(0.2).test
    assert net.evaluate(*held_out)["accuracy"] == accuracy
    assert tuned["fc.weight"].shape == (3, 512)
    assert not np.array_equal(tuned["conv1.weight"], load_file(pytorch_weights)["conv1.weight"])


@pytest.mark.parametrize("fraction", [1.15, None])
def test_a_crop_that_timm_pads_for_is_the_whole_image(fraction, pytorch_weights, photos, run):
    config = {"pretrained_cfg": {"input_size": [3, 32, 32], "crop_pct": fraction}}
    Path(pytorch_weights).with_name("config.json").write_text(json.dumps(config))
    _, err = run(f"train --weights {pytorch_weights} --data photos --freeze --epochs 1 --out run")
    assert "its way of resizing is not known" in err
    assert cs.load("run/model.safetensors").preprocessing.resize == (32, 32)


def test_a_column_that_was_constant_counts_once_it_varies(run):
    for name, years in (("old", [2020]), ("new", [2020, 2024])):
        rows = [f"{years[n % len(years)]},{n % 7},{'ab'[n % 2]}" for n in range(40)]
        Path(f"{name}.csv").write_text("\n".join(["year,x,y", *rows]))
    assert "ignored: year" in run("train --data old.csv --epochs 1 --out old").out
    out, _ = run("train --weights old --data new.csv --validation 0 --epochs 1 --out new")
    found = cs.load("new/model.safetensors").preprocessing
    assert (found.mean[0], found.scale[0], "ignored" in out) == (2022, 0.5, False)


def test_a_deeper_resnet_from_a_wrapper_with_timms_config(pytorch_weights, photos, run):
    state = load_file(pytorch_weights)
    state |= {k.replace("1.1.", "1.2."): v for k, v in state.items() if k.startswith("layer1.1.")}
    save_file({f"_orig_mod.module.{k}": v for k, v in state.items()}, "w.safetensors")
    config = {"input_size": [3, 38, 38], "crop_pct": 0.95, "interpolation": "bicubic"}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": config | {"mean": [0.5] * 3}}))
    out, _ = run("train --weights w.safetensors --data photos --freeze --epochs 1 --out run")
    assert "model: resnet20" in out
    assert "config.json's preprocessing" in out
    assert_array_equal(weights_in("run")["layer1.2.conv1.weight"], state["layer1.2.conv1.weight"])
    found = cs.load("run/model.safetensors").preprocessing
    assert (found.resize, found.crop, found.interpolation) == ((40, 40), (38, 38), "bicubic")
    assert found.mean.tolist() == [127.5] * 3
    with pytest.raises(ValueError, match=r"the prefix 'module\.'"):
        cs.layer.Linear(1, 1, bias=False).load_state_dict({"module.weight": [[1.0]]})
