"""Published models give on the GPU, where texts are padded, what they give on the CPU."""

import numpy as np
import pytest
from checkpoints import TEXTS, from_transformers
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import loss, opt, zoo
from cysinga._pretrained.sampling import TOKENS_PER_WAIT

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
DRAWS = [{}, {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "seed": 0}]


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


@pytest.fixture
def writer(tmp_path):
    from_transformers(tmp_path, "llama", "CausalLM", eos_token_id=None)
    return zoo.pretrained(tmp_path)


@pytest.mark.parametrize("options", DRAWS)
def test_generation(gpu, writer, options):
    expected = writer.generate("the cat", 11, **options)
    stop = expected.split()[3]
    stopped = writer.generate("the cat", 11, stop=stop, **options)
    assert writer.to_device(gpu).generate("the cat", 11, **options) == expected != stopped
    assert writer.generate("the cat", 11, stop=stop, **options) == stopped


@pytest.mark.parametrize("options", DRAWS)
def test_a_step_of_generation_copies_nothing(gpu, counts, writer, options):
    def counted(tokens):
        counts.clear()
        writer.generate("the cat", tokens, **options)
        return [counts[name] for name in ("uploads", "downloads", "waits")]

    writer.to_device(gpu).generate("the cat", 4, **options)
    uploads, downloads, waits = counted(1)
    assert counted(TOKENS_PER_WAIT) == [uploads, downloads, waits]
    assert counts["graphs"] == TOKENS_PER_WAIT - 1
    assert counted(2 * TOKENS_PER_WAIT) == [uploads, 2 * downloads, 2 * waits]


@pytest.mark.parametrize("options", DRAWS)
def test_generation_reports_a_nan(gpu, writer, options):
    writer.backbone.norm.weight.set_value(np.nan)
    for place in (cs.device.get_default_device(), gpu):
        with pytest.raises(ValueError, match="output is NaN or infinite"):
            writer.to_device(place).generate("the cat", 3, **options)
