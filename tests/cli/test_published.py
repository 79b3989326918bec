"""The commands on published models, and on texts."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoints import WORDS, from_timm, from_transformers
from PIL import Image

import cysinga as cs


def samples(count):
    rng, others = np.random.default_rng(count), [it for it in WORDS if it not in ("cat", ",")]
    for number in range(count):
        words = [*rng.choice(others, rng.integers(4, 9)), *["cat"] * (number % 2)]
        yield " ".join(rng.permutation(words)), ("other", "feline")[number % 2]


@pytest.fixture
def encoder():
    from_transformers(Path("encoder"), "bert")
    rows = [f"{n},{label},{text}" for n, (text, label) in enumerate(samples(400))]
    Path("pets.csv").write_text("\n".join(["id,kind,note", *rows]))


def last_epoch(folder):
    return json.loads(Path(folder, "history.json").read_text())[-1]


@pytest.mark.usefixtures("encoder")
@pytest.mark.parametrize("more", ["", "--lora 4"])
def test_a_table_of_texts_is_classified(more, run):
    trained = run(f"train --weights encoder --data pets.csv --lr 3e-3 --out run {more}")
    assert "320 texts; 2 classes of 'kind'" in trained.out
    assert "the text is 'note'; left out 'id'" in trained.err
    assert last_epoch("run")["val_accuracy"] > 0.9
    assert json.loads(run("evaluate run --json").out)["loss"] == pytest.approx(
        last_epoch("run")["val_loss"], 1e-3
    )
    Path("lines.txt").write_text("the cat ran on a mat\n\nthe dog ran on a mat\n")
    for inputs in "'the cat ran on a mat' 'the dog ran on a mat'", "lines.txt":
        assert [
            it.split(",")[1] for it in run(f"predict run {inputs} --csv").out.splitlines()[1:]
        ] == ["feline", "other"]
    for missing in "new-mail/", "data/pets", "pets.cvs":
        assert f"{missing}: there is no such file" in run(f"predict run {missing}").err
    assert not run("predict run 'a cat and/or a dog.' cat. ").err
    assert run("predict run pets.csv --keep id --csv").out.startswith("row,id,class,")
    assert "texts of up to 40 tokens, from note" in run("info run").out
    assert "attention_mask, token_type_ids, each int64" in run("export run").out
    onnx.checker.check_model("run/model.onnx")
    assert "resuming" in run("train --out run --resume").out
    assert "kept the classifier" in run("train --weights run --data pets.csv --epochs 1").out


@pytest.mark.usefixtures("encoder")
def test_a_number_is_learnt_in_its_own_units(run):
    rows = [f"{text},{1000 + 50.5 * (label == 'feline')}" for text, label in samples(400)]
    Path("prices.csv").write_text("\n".join(["note,price", *rows]))
    run("train --weights encoder --data prices.csv --lr 3e-3 --out run")
    assert cs.load("run/model.safetensors").predict(["the cat ran on a mat"]) == pytest.approx(
        1050, abs=15
    )


@pytest.mark.usefixtures("encoder")
def test_folders_of_texts_are_classes(run, refusal):
    for part, count in ("train", 40), ("test", 10):
        for number, (text, label) in enumerate(samples(count)):
            Path("mail", part, label).mkdir(parents=True, exist_ok=True)
            Path("mail", part, label, f"{number}.txt").write_text(text)
    assert "cysinga train --weights sentence-transformers/" in refusal("train --data mail")
    assert (
        "10 samples, the data's test part"
        in run("train --weights encoder --data mail --freeze --out run").out
    )
    assert len(run("predict run mail/test").out.splitlines()) == 11


@pytest.mark.usefixtures("encoder")
def test_what_does_not_fit_is_said(refusal, capsys):
    Path("story.txt").write_text("the cat sat . " * 300)
    assert "plain text trains a language model" in refusal(
        "train --weights encoder --data story.txt"
    )
    assert "--lora needs --weights" in refusal("train --lora")
    assert cs._cli.main(["train", "--data", "pets.csv", "--target", "kind"]) == 1
    assert "all-MiniLM-L6-v2 --data " in capsys.readouterr().err


@pytest.mark.parametrize("more", ["", "--lora"])
def test_a_language_model_learns_a_text(more, run):
    from_transformers(Path("writer"), "llama", "CausalLM")
    Path("story.txt").write_text("the cat sat on a mat . " * 400)
    run(f"train --weights writer --data story.txt --lr 1e-2 --epochs 12 --out run {more}")
    assert (
        run("predict run --prompt 'the cat' --length 4 --temperature 0").out
        == "the cat sat on a mat\n"
    )
    run("predict writer --prompt cat --chat --length 3")
    assert json.loads(run("evaluate run --json").out)["accuracy"] > 0.95
    run("info run")


def test_a_published_image_model_is_fine_tuned(run):
    from_timm(Path("net"), "convnext_tiny", dims=[8, 8, 16, 24], depths=[1, 1, 1, 1])
    for number in range(20):
        Path("photos", colour := ("red", "blue")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + number, 50), colour).save(f"photos/{colour}/{number}.png")
    assert "replaced the classifier" in run("train --weights net --data photos --out run").out
    assert last_epoch("run")["val_accuracy"] == 1
    assert "blue" in run("predict run photos/blue/1.png").out.split()
    run("export run")


def test_two_columns_are_a_pair_and_addresses_and_dates_are_not_text(run):
    from_transformers(Path("ranker"), "bert", "SequenceClassification", num_labels=1)
    pair = "the cat sat on the mat", "the dog ran under the roof"
    others = "https://example.org/some/long/path", "Mon Apr 06 22:19:01 PDT 2009"
    Path("pairs.csv").write_text(f"url,date,query,passage\n{','.join(others + pair)}\n")
    found = run("predict ranker pairs.csv --csv --header 1").out.split()[-1].split(",")[-1]
    assert float(found) == pytest.approx(cs.zoo.pretrained("ranker").predict([pair]).item(), 1e-5)


@pytest.mark.usefixtures("encoder")
def test_a_table_of_texts_needs_no_header(run):
    Path("bare.csv").write_text("\n".join(f"{text},{label}" for text, label in samples(50)))
    assert (
        "40 texts; 2 classes of 'column 2'"
        in run("train --weights encoder --data bare.csv --epochs 1").out
    )


def test_a_config_of_the_users_own_does_not_make_a_run_a_published_model(run):
    run("train mlp --epochs 1 --out run")
    Path("run/config.json").write_text('{"notes": "mine"}')
    assert "kept the classifier" in run("train --weights run --epochs 1").out


@pytest.mark.usefixtures("encoder")
def test_weights_that_do_not_suit_the_model_or_the_data(run, refusal):
    Path("a.csv").write_text("a,b\n" + "".join(f"{n},{n % 2}\n" for n in range(20)), "utf-8")
    run("train mlp --epochs 1 --out first")
    assert "another architecture than MODEL; leave" in refusal("train convnet --weights first")
    assert "a table, and the model takes images" in refusal("train --weights first --data a.csv")
    assert "it takes texts, and the data are images" in refusal("train --weights encoder")
