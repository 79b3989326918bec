"""Each family gives the outputs and the gradients of transformers or timm."""

import numpy as np
import pytest
from checkpoints import TEXTS, from_timm, from_transformers, tokenized, write_json
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import save_file

import cysinga as cs
from cysinga import loss, opt, zoo

torch = pytest.importorskip("torch")

NO_DROPOUT = {
    "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
    "distilbert": ("dropout", "attention_dropout", "seq_classif_dropout"),
    "gpt2": ("resid_pdrop", "embd_pdrop", "attn_pdrop"),
}
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip
DECODERS = [
    ("gpt2", {}),
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "rope_parameters": LLAMA3}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}}),
    ("mistral", {}),
    ("qwen2", {}),
    ("qwen3", {}),
]
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), np.uint8)


def without_dropout(family):
    return dict.fromkeys(NO_DROPOUT.get("bert" if "roberta" in family else family, ()), 0.0)


def assert_same_before_and_after_a_step(net, samples, outputs, peer, cost):
    """The parameters' names differ, so gradients are compared by what they do to the outputs."""
    before = outputs().detach()
    assert_allclose(net.predict(samples[0]), before, atol=2e-5 * before.abs().max())
    cost().backward()
    trained = [it for it in peer.parameters() if it.grad is not None]
    norm = sum(it.grad.square().sum() for it in trained).sqrt().item()
    torch.optim.SGD(trained, 0.05 / norm).step()
    for _, part in net.named_modules():
        if hasattr(part, "running_mean"):
            part.freeze()
            for parameter in part.parameters():
                parameter.requires_grad = True
    net.compile(opt.SGD(lr=0.05 / norm), loss.SoftmaxCrossEntropy()).train_on_batch(*samples)
    ours = sum(it.grad.square().sum().item() for it in net.parameters()) ** 0.5
    assert ours == pytest.approx(norm, 1e-4)
    change = outputs().detach() - before
    assert_allclose(
        net.predict(samples[0]) - before.numpy(), change, atol=2e-3 * change.abs().max()
    )


def check_classifier(net, x, peer, outputs):
    labels = np.arange(len(x)) % 2

    def cost():
        return torch.nn.functional.cross_entropy(outputs(), torch.tensor(labels))

    assert_same_before_and_after_a_step(net, (x, labels), outputs, peer, cost)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "llama"]
)
def test_a_classifier_of_text(family, tmp_path):
    labels = {0: "no", 1: "perhaps", 2: "yes"}
    settings = {"id2label": labels, **without_dropout(family)}
    peer = from_transformers(tmp_path, family, "SequenceClassification", **settings)
    net, x = (
        zoo.pretrained(tmp_path),
        list(zip(TEXTS, TEXTS[::-1], strict=True)) if family == "bert" else TEXTS,
    )
    inputs = tokenized(tmp_path, x)
    assert net.class_names == list(labels.values())
    padded = {name: it.numpy() for name, it in inputs.items()}
    assert_allclose(net.predict(padded), net.predict(x), atol=1e-5)
    check_classifier(net, x, peer, lambda: peer(**inputs).logits)


@pytest.mark.parametrize(("family", "settings"), DECODERS)
def test_a_language_model(family, settings, tmp_path):
    peer = from_transformers(tmp_path, family, "CausalLM", **settings, **without_dropout(family))
    net, prompt = zoo.pretrained(tmp_path), tokenized(tmp_path, TEXTS[:1])
    net.stop_ids, peer.generation_config.eos_token_id = [], None
    greedy = peer.generate(**prompt, max_new_tokens=50, do_sample=False)[0]
    assert TEXTS[0] + net.generate(TEXTS[0], 50) == net.preprocessing.decode(greedy.numpy())

    net.stop_ids, inputs = [2], tokenized(tmp_path, [f"{text} </s>" for text in TEXTS])
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def outputs():
        return peer(**inputs).logits[range(len(TEXTS)), inputs["attention_mask"].sum(1) - 2]

    def cost():
        return peer(**inputs, labels=labels).loss

    net.compile(None, loss.SoftmaxCrossEntropy())
    assert net.evaluate(TEXTS, batch_size=3)["loss"] == pytest.approx(cost().item(), 1e-5)
    assert_same_before_and_after_a_step(net, (TEXTS,), outputs, peer, cost)


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_a_head_for_each_token(task, tmp_path):
    peer, inputs = from_transformers(tmp_path, "bert", task), tokenized(tmp_path, TEXTS)
    found = peer(**inputs)
    expected = found.logits if "Token" in task else torch.stack(found[:2], -1)
    is_real = inputs["attention_mask"].numpy() > 0
    ours = zoo.pretrained(tmp_path).predict(TEXTS, batch_size=3)
    assert_allclose(ours[is_real], expected.detach()[is_real], atol=1e-5)


@pytest.mark.parametrize(
    ("family", "task"),
    [("bert", ""), ("roberta", "MaskedLM"), ("distilbert", "MaskedLM"), ("gpt2", "CausalLM")],
)
def test_embeddings_are_means_unless_the_checkpoint_says(family, task, tmp_path):
    peer = from_transformers(tmp_path, family, task).base_model
    expected = [peer(**tokenized(tmp_path, [it]))[0][0].mean(0).tolist() for it in TEXTS]
    assert_allclose(zoo.pretrained(tmp_path).embed(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "pool"),
    [
        ("cls_token", lambda x: x[0]),
        ("max_tokens mean_tokens", lambda x: torch.cat([x.amax(0), x.mean(0)])),
        ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
        ("lasttoken", lambda x: x[-1]),
    ],
)
def test_the_modules_of_sentence_transformers(flags, pool, tmp_path):
    peer, dense = from_transformers(tmp_path, "bert"), torch.nn.Linear(24 * len(flags.split()), 7)
    kinds = {
        "": "Transformer",
        "1_Pooling": "Pooling",
        "2_Dense": "Dense",
        "3_Normalize": "Normalize",
    }
    modules = [
        {"path": at, "type": f"sentence_transformers.models.{it}"} for at, it in kinds.items()
    ]
    write_json(tmp_path / "modules.json", modules)
    write_json(
        tmp_path / "1_Pooling/config.json", {f"pooling_mode_{it}": True for it in flags.split()}
    )
    write_json(tmp_path / "2_Dense/config.json", {"out_features": 7})
    state = {f"linear.{name}": it.numpy() for name, it in dense.state_dict().items()}
    save_file(state, tmp_path / "2_Dense/model.safetensors")
    pooled = torch.stack([pool(peer(**tokenized(tmp_path, [it]))[0][0]) for it in TEXTS])
    expected = torch.nn.functional.normalize(dense(pooled).tanh()).detach()
    padded = {name: it.numpy() for name, it in tokenized(tmp_path, TEXTS).items()}
    for x in TEXTS, padded:
        assert_allclose(zoo.pretrained(tmp_path, 3).embed(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("resnet", {}),
        ("resnet", {"layer_type": "basic", "downsample_in_first_stage": True}),
        ("convnext", {}),
        ("convnextv2", {}),
        ("vit", {"qkv_bias": False}),
        ("dinov2", {}),
        ("dinov2", {"use_swiglu_ffn": True}),
    ],
)
def test_an_image_classifier_of_transformers(family, settings, tmp_path):
    peer = from_transformers(tmp_path, family, "ImageClassification", num_labels=5, **settings)
    x = torch.tensor(PIXELS) / 127.5 - 1
    check_classifier(zoo.pretrained(tmp_path), PIXELS, peer, lambda: peer(x).logits)


_NARROW, _VIT = (
    {"dims": [8, 8, 16, 24], "depths": [1, 2, 1, 1]},
    {"embed_dim": 24, "depth": 2, "img_size": 32, "patch_size": 8},
)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("resnet18", {"channels": [8, 8, 16, 16]}),
        ("resnet26d", {"channels": [4, 4, 8, 8]}),
        ("resnext50_32x4d", {"layers": [1, 1, 1, 1], "channels": [16, 16, 32, 32]}),
        ("efficientnet_b0", {}),
        ("tf_efficientnet_b1", {}),
        ("tf_efficientnet_lite0", {}),
        ("tf_efficientnetv2_b0", {}),
        ("mobilenetv2_050", {}),
        ("mobilenetv3_small_050", {}),
        ("mobilenetv3_large_075", {}),
        ("tf_mobilenetv3_small_minimal_100", {}),
        ("convnext_tiny", _NARROW),
        ("convnextv2_atto", _NARROW),
        ("vit_tiny_patch16_224", _VIT),
        ("vit_small_patch14_dinov2", _VIT),
    ],
)
def test_an_image_classifier_of_timm(architecture, changes, tmp_path):
    peer, x = from_timm(tmp_path, architecture, **changes), torch.tensor(PIXELS) / 127.5 - 1
    net = zoo.pretrained(tmp_path)
    features = peer.forward_head(peer.forward_features(x), pre_logits=True).detach()
    assert_allclose(net.embed(PIXELS), features, atol=2e-5 * features.abs().max())
    check_classifier(net, PIXELS, peer, lambda: peer(x))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("Bit", {"size": {"shortest_edge": 39}, "crop_size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
    ],
)
def test_pictures_are_prepared_as_their_processor_does(kind, settings, tmp_path, rng):
    from_transformers(tmp_path, "convnext")
    processor = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")(**settings)
    processor.save_pretrained(tmp_path)
    net = zoo.pretrained(tmp_path)
    blobs = Image.fromarray(rng.integers(60, 200, (9, 9, 3), np.uint8))
    pictures = [blobs.resize(size) for size in [(71, 50), (45, 90)]]
    pictures[0].save(tmp_path / "first.png")
    ours = net.preprocessing(cs.tensor.from_numpy(net._inputs("predict", pictures)))
    assert_allclose(
        ours, processor(pictures, return_tensors="np").pixel_values, atol=1.01 / 255 / 0.22
    )
    assert_allclose(net.embed([tmp_path / "first.png"]), net.embed([np.asarray(pictures[0])]))
