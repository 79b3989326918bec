"""Models that are described in a file."""

import json
import tomllib
from pathlib import Path

import pytest

import cysinga as cs

EXAMPLE = Path(__file__).parents[2] / "examples" / "small_net.toml"
LINEAR = 'layers = ["Linear"]\n'


def column(folder, name):
    return [record[name] for record in json.loads(Path(folder, "history.json").read_text())]


def test_the_example_learns_and_json_is_the_same(run):
    Path("net.json").write_text(json.dumps(tomllib.loads(EXAMPLE.read_text())), "utf-8-sig")
    run(f"train '{EXAMPLE}' --epochs 3")
    run("train net.json --epochs 3")
    assert column("runs/small_net-1", "val_accuracy")[-1] > 0.9
    assert column("runs/net-1", "loss") == column("runs/small_net-1", "loss")


def test_a_schedule_scales_with_the_epochs_and_the_rate(houses, run):
    schedule = 'schedule = {type = "Piecewise", values = [0.1, 0.01], epochs = [6]}'
    Path("net.toml").write_text(f'model = "mlp"\nepochs = 8\noptimizer = "SGD"\n{schedule}')
    assert "SGD" in run("train net.toml --data houses.csv --epochs 4 --lr 0.02 --out run").out
    assert column("run", "lr") == pytest.approx([0.02, 0.02, 0.02, 0.002])


def test_the_last_layer_follows_the_data(houses, run):
    Path("net.json").write_text('[{"type": "Linear", "out_features": 10}]')
    assert "gets 1 output, not 10" in run("train net.json --data houses.csv --epochs 1").out
    Path("net.json").write_text('["Linear", "Softmax"]')
    assert not run("train net.json --data houses.csv --target size --epochs 1 --out run").err
    assert cs.load("run/model.safetensors")[0].out_features == 2


def test_a_net_for_text(run):
    Path("text.txt").write_text("abcde" * 100)
    Path("net.toml").write_text(
        'layers = [{type = "Embedding", embedding_dim = 4},\n'
        '{type = "GRU", hidden_size = 8, returns = "sequence"}, {type = "Linear"}]'
    )
    run("train net.toml --data text.txt --epochs 1 --out run")
    assert cs.load("run/model.safetensors")[0].weight.shape == (5, 4)


def test_a_run_keeps_its_own_copy(houses, run, refusal):
    Path("net.toml").write_text(LINEAR)
    run("train net.toml --data houses.csv --epochs 1 --out run")
    Path("net.toml").write_text(f"{LINEAR}lr = 1")
    assert "net.toml has changed" in refusal("train net.toml --out run --resume")
    Path("net.toml").unlink()
    assert "resuming" in run("train --out run --resume").out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LINEAR}epocs = 3", "no setting 'epocs'; did you mean 'epochs'?"),
        ('layers = ["relu"]', "layer 0: there is no layer 'relu'; did you mean 'ReLU'?"),
        ('layers = [{type = "Linear", out_feature = 3}]', "did you mean 'out_features'?"),
        ('layers = [{type = "Dropout", p = 7}, "Linear"]', "layer 0: Dropout"),
        ('layers = ["Linear", "Linear"]', "layer 0: Linear"),
        ('layers = ["ReLU"]', "gives 5 outputs for a sample, and the data need 1"),
        ('layers = [{type = "MaxPool2d", kernel_size = 2}]', "does not fit samples of 3"),
        (f'{LINEAR}optimizer = {{type = "SGD", momentun = 0.9}}', "did you mean 'momentum'?"),
        (f'{LINEAR}[optimizer]\ntype = "SGD"\nepochs = 3', "move it to the file's top"),
        (f'{LINEAR}lr = 0.1\noptimizer = {{type = "SGD", lr = 0.2}}', "different learning rates"),
        (f'{LINEAR}schedule = "Step"', "schedule: give the epochs"),
        (f'{LINEAR}epochs = "ten"', "epochs"),
        (f"{LINEAR}epochs = ", "line 2"),
        ('model = "resnet"', "did you mean 'resnet"),
        ("", "either layers"),
    ],
)
def test_mistakes_are_named_with_their_file(text, message, houses, refusal):
    Path("net.toml").write_text(text + "\n")
    line = refusal("train net.toml --data houses.csv")
    assert "net.toml: " in line
    assert message in line
