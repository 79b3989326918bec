"""Published models give on the GPU, where texts are padded, what they give on the CPU."""

import numpy as np
import pytest
from checkpoints import TEXTS, from_transformers
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import loss, opt, zoo

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)


@pytest.mark.parametrize(
    ("family", "task", "samples"),
    [
        ("roberta", "SequenceClassification", (TEXTS, np.array([0, 1, 1, 0]))),
        ("llama", "CausalLM", (TEXTS,)),
        ("dinov2", "ImageClassification", (PIXELS, np.array([0, 1, 1, 0]))),
    ],
)
def test_training_and_prediction(gpu, family, task, samples, tmp_path):
    from_transformers(tmp_path, family, task, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    nets = zoo.pretrained(tmp_path), zoo.pretrained(tmp_path).to_device(gpu)
    for net in nets:
        net.compile(opt.SGD(lr=0.01), loss.SoftmaxCrossEntropy())
        net.fit(*samples, epochs=2, shuffle=False, verbose=False)
    assert_allclose(*(net.predict(samples[0]) for net in nets), atol=1e-4)
    assert_allclose(*(cs.quantize(net).predict(samples[0]) for net in nets), atol=1e-2)


def test_generation(gpu, tmp_path):
    from_transformers(tmp_path, "llama", "CausalLM", eos_token_id=None)
    net = zoo.pretrained(tmp_path)
    expected = net.generate("the cat", 6)
    assert net.to_device(gpu).generate("the cat", 6) == expected != ""
