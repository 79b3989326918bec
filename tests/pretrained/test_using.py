"""Training, adapting, quantizing, saving and exporting published models."""

import pickle
import shutil

import numpy as np
import pytest
from checkpoints import TEXTS, WORDS, from_transformers, tokenized
from exporting import Exported
from numpy.testing import assert_allclose, assert_array_equal
from replaying import plans_made_by

import cysinga as cs
from cysinga import callback, data, loss, metric, opt, tensor, zoo
from cysinga._pretrained.sampling import Sampler

pytestmark = pytest.mark.filterwarnings("error::cysinga.graph.EagerWarning")

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
KINDS = {
    "bert": ("SequenceClassification", TEXTS),
    "llama": ("CausalLM", TEXTS),
    "gpt2": ("CausalLM", TEXTS),
    "resnet": ("ImageClassification", PIXELS),
    "dinov2": ("", PIXELS),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {family: tmp_path_factory.mktemp(family) for family in KINDS}
    for family, (task, _) in KINDS.items():
        from_transformers(found[family], family, task)
    return found


def sentences(count, rng):
    """Those of class 1 have a cat in them."""
    labels, others = rng.integers(0, 2, count), [it for it in WORDS if it != "cat"]
    words = ([*rng.choice(others, rng.integers(1, 9)), *["cat"] * it] for it in labels)
    return [" ".join(rng.permutation(some)) for some in words], labels


def compiled(net, lr=3e-3):
    net.use_graph = True
    return net.compile(opt.AdamW(lr=lr), loss.SoftmaxCrossEntropy(), metric.Accuracy())


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_texts_of_any_length_are_learnt_with_few_recordings(family, folders, rng):
    net, (x, y), history = compiled(zoo.pretrained(folders[family], 2)), sentences(640, rng), []
    plans = plans_made_by(lambda: history.extend(net.fit(x, y, epochs=5, verbose=False)))
    assert 0 < len(plans) <= 12
    assert net.evaluate(*sentences(100, rng))["accuracy"] > 0.95


def test_every_form_of_texts_gives_the_same(folders):
    net, labels = compiled(zoo.pretrained(folders["bert"])), np.array([0, 1, 1, 0])
    expected = net.predict(TEXTS)
    for x in np.array(TEXTS), np.array(TEXTS, object), tuple(TEXTS), iter([TEXTS[:1], TEXTS[1:]]):
        assert_allclose(net.predict(x, batch_size=3), expected, atol=1e-6)
    batches = [(TEXTS[:1], labels[:1]), (TEXTS[1:], labels[1:])]
    assert net.evaluate(batches) == pytest.approx(net.evaluate(TEXTS, labels))
    for validation in batches, (TEXTS, labels), 0.5:
        assert "val_loss" in net.fit(TEXTS, list(labels), validation=validation, verbose=False)[0]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_texts_are_taken_from_a_dataframe(library, folders, rng):
    make, (texts, labels) = pytest.importorskip(library).DataFrame, sentences(64, rng)
    kinds = [("any", "cat")[it] for it in labels]
    frame = make({"id": range(64), "kind": kinds, "note": texts})
    net = compiled(zoo.pretrained(folders["bert"], 2))
    with pytest.warns(data.DataWarning, match="the text is 'note'; left out 'id'"):
        history = net.fit(frame, "kind", validation=frame, verbose=False)
    assert net.class_names == ["any", "cat"]
    expected = net.evaluate(texts, labels)
    assert history[0]["val_loss"] == pytest.approx(expected["loss"], 1e-5)
    assert net.evaluate(frame) == net.evaluate(frame[["note"]], frame["kind"]) == expected
    assert repr(net.report(frame)) == repr(net.report(texts, labels))
    assert_array_equal(net.predict(frame), net.predict(texts))
    assert_array_equal(net.embed(frame), net.embed(texts))
    with pytest.raises(ValueError, match="no column 'note'"):
        net.predict(frame[["id"]])


def test_a_language_model_takes_a_dataframe(folders):
    frame = pytest.importorskip("pandas").DataFrame({"note": TEXTS})
    net = compiled(zoo.pretrained(folders["llama"]))
    history = net.fit(frame, validation=frame, verbose=False)
    assert history[0]["val_loss"] == pytest.approx(net.evaluate(TEXTS)["loss"], 1e-5)


def test_long_texts_are_cut_and_counted(folders):
    net = zoo.pretrained(folders["bert"])
    with pytest.warns(data.DataWarning, match="cut 2 of 3 texts to 40 tokens"):
        found = net.embed(["cat " * 39, "dog", "cat " * 500])
    assert_allclose(found[[0, 2]], net.embed(["cat " * 38] * 2), atol=1e-6)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ("the cat", TypeError, "put a single one in a list"),
        ([], ValueError, "no samples"),
        (["cat", None], TypeError, "sample 1 is None"),
        ([float("nan"), "cat"], TypeError, "sample 0 is nan"),
        (["\ud800"], ValueError, "surrogate"),
        (np.ones((2, 41), int), ValueError, "41 tokens are more than the model's 40"),
        (np.full((2, 4), 99), IndexError, "id 99"),
    ],
)
def test_bad_inputs_are_named(x, error, message, folders):
    with pytest.raises(error, match=message):
        zoo.pretrained(folders["bert"]).predict(x)


@pytest.mark.parametrize("family", ["bert", "resnet"])
def test_a_frozen_backbone_runs_once_until_it_is_unfrozen(family, folders):
    class Thaw(callback.Callback):
        def on_epoch_end(self, model, history):
            model.unfreeze()

    net, x, y = zoo.pretrained(folders[family], 2), KINDS[family][1], np.array([0, 1, 1, 0])
    net.backbone.freeze()
    net.compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
    head = cs.FeedForwardNet([pickle.loads(pickle.dumps(net.head))])
    head.compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy()).fit(
        net.embed(x), y, epochs=5, verbose=False
    )
    before = net.embed(x)
    with cs.profile() as once:
        net.embed(x)
    with cs.profile() as fitting:
        net.fit(x, y, epochs=5, verbose=False)

    def calls(profile):
        kinds = ("conv2d", "varlen_attention")
        return sum(it["calls"] for it in profile.rows("operation") if it["name"].startswith(kinds))

    assert 0 < calls(fitting) <= 2 * calls(once)
    assert_allclose(net.head.weight.detach(), head[0].weight.detach(), atol=1e-5)
    assert_array_equal(net.embed(x), before)
    net.fit(x, y, epochs=2, callbacks=[Thaw()], verbose=False)
    assert abs(net.embed(x) - before).max() > 1e-4


@pytest.mark.parametrize("family", KINDS)
def test_lora_trains_only_adapters_and_a_new_head_and_merges(family, folders, tmp_path):
    x, is_language = KINDS[family][1], KINDS[family][0] == "CausalLM"
    net = zoo.pretrained(folders[family], None if is_language else 2)
    before, names = net.predict(x), list(net.state_dict())
    net.add_lora(rank=2)
    assert_allclose(net.predict(x), before, atol=1e-5)
    trained = {name for name, it in net.named_parameters() if it.requires_grad}
    adapters = {name for name in net.state_dict() if name.endswith((".up.weight", ".down.weight"))}
    assert trained - adapters == (set() if is_language else {"head.weight", "head.bias"})
    history = compiled(net).fit(x, None if is_language else [0, 1, 1, 0], epochs=30, verbose=False)
    assert history[-1]["loss"] < history[0]["loss"]
    after = net.predict(x)
    net.save(tmp_path / "net")
    assert_array_equal((loaded := cs.load(tmp_path / "net")).predict(x), after)
    assert {name for name, it in loaded.named_parameters() if it.requires_grad} == trained
    assert_allclose(net.merge_lora().predict(x), after, atol=2e-5 * abs(after).max())
    assert list(net.state_dict()) == names


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_one_file_holds_the_whole_model(family, is_quantized, folders, tmp_path):
    net, x = zoo.pretrained(shutil.copytree(folders[family], tmp_path / "source")), KINDS[family][1]
    shutil.rmtree(tmp_path / "source")
    exact = net.predict(x)
    net = cs.quantize(net) if is_quantized else net
    assert_allclose(net.predict(x), exact, atol=0.05 * abs(exact).max())
    net.save(tmp_path / "net")
    for twin in cs.load(tmp_path / "net"), pickle.loads(pickle.dumps(net)):
        assert_array_equal(twin.predict(x), net.predict(x))
        assert twin.class_names == net.class_names
        assert not hasattr(net, "generate") or twin.generate("the cat") == net.generate("the cat")


def test_adapters_and_a_new_head_learn_on_int8_weights(folders, rng):
    net = compiled(cs.quantize(zoo.pretrained(folders["bert"], 2)).add_lora(4), 1e-2)
    assert net.head.weight.requires_grad
    assert net.fit(*sentences(640, rng), epochs=6, verbose=False)[-1]["accuracy"] > 0.9


def test_a_text_loses_the_end_that_matters_least(folders):
    net = zoo.pretrained(folders["bert"])
    net.preprocessing = net.preprocessing.replace(max_length=4, truncation_side="left")
    with pytest.warns(data.DataWarning, match="cut 1 of 2"):
        assert_allclose(*net.embed(["the good dog ran", "dog ran"]), atol=1e-6)
    net = zoo.pretrained(folders["llama"])
    net.preprocessing = net.preprocessing.replace(max_length=4)
    with pytest.warns(data.DataWarning, match="cut 1 of 2 texts to their last 64"):
        assert_allclose(
            *net.predict(["dog " + "cat " * 63 + "ran", "cat " * 63 + "ran"]), atol=1e-5
        )


def test_a_run_resumes_to_the_same_bits(folders, tmp_path, rng):
    def run(name, *stops):
        for epochs in stops:
            cs.seed(0)
            net = compiled(zoo.pretrained(folders["bert"], 2))
            net.fit(*samples, epochs=epochs, checkpoint=tmp_path / name, resume=True, verbose=False)
        return net.predict(TEXTS)

    samples = sentences(70, rng)
    assert_array_equal(run("broken", 1, 3), run("whole", 3))


def test_an_encoder_exports_with_its_mask(folders, tmp_path):
    net = zoo.pretrained(folders["bert"])
    exported, others = Exported(net, TEXTS, tmp_path), [*TEXTS[1:], "good dog " * 15, "cat"]
    inputs = tokenized(folders["bert"], others)
    inputs["token_type_ids"] = inputs["input_ids"] * 0
    assert [it.name for it in exported.proto.graph.input] == list(inputs)
    assert_allclose(exported(*inputs.values())[0], net.predict(others), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("roberta", ""),
        ("distilbert", "TokenClassification"),
        ("gpt2", "SequenceClassification"),
        ("llama", "CausalLM"),
    ],
)
def test_an_exported_model_of_text_takes_any_length(family, task, tmp_path):
    from_transformers(tmp_path, family, task, type_vocab_size=1)
    exported = Exported(zoo.pretrained(tmp_path), ["cat"], tmp_path)
    for texts in ["dog"], [*TEXTS, "good dog " * 15]:
        exported.check({name: it.numpy() for name, it in tokenized(tmp_path, texts).items()})


@pytest.mark.parametrize("family", ["resnet", "dinov2"])
def test_an_image_model_exports(family, folders, tmp_path):
    Exported(zoo.pretrained(folders[family]), PIXELS, tmp_path).check(PIXELS[:3], 1e-4)


class TestGenerate:
    @pytest.fixture
    def net(self, folders):
        net = zoo.pretrained(folders["llama"])
        net.stop_ids, net.use_graph = [], True
        return net

    def test_it_learns_a_conversation_and_its_end(self, folders):
        net, asked = (
            compiled(zoo.pretrained(folders["llama"]), 1e-2),
            [{"role": "user", "content": "good cat"}],
        )
        chat = [*asked, {"role": "assistant", "content": "the bird flew"}]
        net.fit([chat, chat], epochs=60, validation=[chat], verbose=False)
        assert net.generate(asked).strip() == "the bird flew"

    def test_a_seed_repeats_and_streaming_changes_nothing(self, net):
        text = net.generate("the", 30, temperature=2, seed=1)
        assert "".join(net.generate("the", 30, temperature=2, seed=1, stream=True)) == text
        assert net.generate("the", 30, temperature=2, seed=2) != text
        for narrow in {"top_k": 1}, {"top_p": 0}:
            assert net.generate("the", 30, temperature=2, **narrow) == net.generate("the", 30)

    def test_draws_follow_the_probabilities_that_are_kept(self, net):
        scores = net.predict(["the"])[0]
        ids = np.argsort(-scores)[:6]
        chances = np.exp(scores[ids] / 0.5) / np.exp(scores[ids] / 0.5).sum()
        kept = chances[: np.searchsorted(chances.cumsum(), 0.6) + 1]
        options = {"temperature": 0.5, "top_k": 6, "top_p": 0.6}
        drawn = [net.generate("the", 1, seed=seed, **options).strip() for seed in range(400)]
        expected = {}
        for token, chance in zip(ids, kept / kept.sum(), strict=False):
            word = net.preprocessing.decode([token])
            expected[word] = expected.get(word, 0) + chance
        assert {it: drawn.count(it) / 400 for it in drawn} == pytest.approx(expected, abs=0.08)

    @pytest.mark.parametrize(("words", "top_k"), [(33, 32), (1000, 3), (1000, 40)])
    def test_top_k_keeps_the_likeliest_of_any_vocabulary(self, words, top_k, rng):
        scores = rng.permutation(words).astype("float32") - words
        sampler, on_device = Sampler(1e9, top_k, 1, 0), tensor.from_numpy(scores)
        uniforms = tensor.from_numpy((np.arange(top_k)[:, None] + 0.5) / top_k)
        drawn = [sampler.draw(on_device, uniform).item() for uniform in uniforms]
        assert drawn == sorted(np.argsort(-scores)[:top_k])

    def test_it_stops_before_a_string_or_a_token(self, net):
        options = {"max_new_tokens": 40, "temperature": 3, "seed": 0}
        text = net.generate("the", **options)
        stop = " ".join(text.split()[8:10])[1:-1]
        assert (
            "".join(net.generate("the", stop=stop, stream=True, **options))
            == text.partition(stop)[0]
        )
        word = text.split()[5]
        ended = net.generate("the", stop=[int(net.preprocessing.encode(word)[0])], **options)
        assert ended.split() == text.split()[: text.split().index(word)]

    def test_two_streams_keep_their_own_caches(self, net):
        streams = [net.generate(it, 20, temperature=1, seed=0, stream=True) for it in TEXTS[:2]]
        firsts = list(map(next, streams))
        found = [first + "".join(rest) for first, rest in zip(firsts, streams, strict=True)]
        assert found == [net.generate(it, 20, temperature=1, seed=0) for it in TEXTS[:2]]

    def test_the_end_of_the_context_is_said(self, net):
        with pytest.warns(data.DataWarning, match="stopped at the 64 tokens"):
            net.generate("cat " * 60, 10)
        with pytest.raises(ValueError, match="the prompt has 64 tokens"):
            net.generate("cat " * 64)

    def test_a_template_runs_in_a_sandbox(self, net):
        net.preprocessing = net.preprocessing.replace(
            chat_template="{{ messages.__class__.__base__.x }}"
        )
        with pytest.raises(ValueError, match=r"chat template failed.*unsafe"):
            net.generate([{"role": "user", "content": "cat"}])
