"""Steps that reach a model's own methods, or settings that are not plain attributes."""

from dataclasses import dataclass
from types import SimpleNamespace

import cysinga as cs
from cysinga import graph, layer, loss, opt, tensor


def test_train_on_batch_inside_a_step_follows_its_schedule():
    def run(wrap):
        cs.seed(0)
        x, y = tensor.randn((8, 5)), tensor.randint(0, 3, 8)
        sgd = opt.SGD(lr=opt.Cosine(0.5, steps=6))
        net = cs.FeedForwardNet([layer.Linear(5, 3)]).compile(sgd, loss.SoftmaxCrossEntropy())
        step = wrap(lambda x, y: net.train_on_batch(x * 2, y)[0])
        return [step(x, y).item() for _ in range(6)], sgd.steps

    assert run(graph.replay) == run(lambda step: step)


def test_a_setting_in_a_slot_is_watched():
    @dataclass(slots=True)
    class Settings:
        gain: float

    settings = Settings(2.0)
    step = graph.replay(lambda x: x * settings.gain)
    assert [step(tensor.ones(())).item() for _ in range(2)] == [2, 2]
    settings.gain = 3.0
    assert step(tensor.ones(())).item() == 3


def test_settings_that_are_read_all_at_once_are_watched():
    settings = SimpleNamespace(gain=2.0)
    step = graph.replay(lambda x: x * sum(vars(settings).values()))
    assert [step(tensor.ones(())).item() for _ in range(2)] == [2, 2]
    settings.gain = 3.0
    assert step(tensor.ones(())).item() == 3
