"""The schedules: their values, their saved form, and PyTorch's."""

import pytest

from cysinga import opt
from cysinga._io.config import decode, encode


def test_cosine_and_piecewise():
    cosine = opt.Cosine(0.5, epochs=4, final=0.1)
    assert [cosine(n) for n in (0, 2, 4, 9)] == pytest.approx([0.5, 0.3, 0.1, 0.1])
    steps = opt.Piecewise([3, 2, 1], steps=[2, 3])
    assert [steps(n) for n in range(5)] == [3, 3, 2, 1, 1]
    assert (cosine.unit, steps.unit) == ("epochs", "steps")
    assert repr(steps) == "Piecewise(values=[3.0, 2.0, 1.0], steps=[2, 3])"


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (opt.Step(8, 0.5, epochs=2), [8, 8, 4, 4, 2, 2]),
        (opt.Exponential(8, 0.25, steps=2), [8, 4, 2, 1]),
        (opt.Cosine(6, steps=4, warmup=2), [2, 4, 6, 3, 0, 0]),
        (
            opt.OneCycle(8, steps=5, pct_start=0.6, div_factor=2, final_div_factor=2),
            [4, 6, 8, 5, 2, 2],
        ),
        (opt.OneCycle(1, steps=5, pct_start=0.6).momentum(0.5, 0.9), [0.9, 0.7, 0.5, 0.7, 0.9]),
        (opt.OneCycle(8, steps=2, pct_start=0.5, div_factor=2, final_div_factor=2), [8, 2]),
    ],
)
def test_schedules_and_their_saved_form(schedule, expected):
    for each in (schedule, decode(encode(schedule), object)):
        assert [each(n) for n in range(len(expected))] == pytest.approx(expected)
        assert each.unit == schedule.unit


def test_schedules_match_pytorch():
    torch = pytest.importorskip("torch")
    peers = torch.optim.lr_scheduler

    def warmed_up(sgd):
        parts = [peers.LinearLR(sgd, 1 / 6, total_iters=5), peers.CosineAnnealingLR(sgd, 18, 0.01)]
        return peers.SequentialLR(sgd, parts, [5])

    for schedule, make in [
        (opt.Step(0.4, steps=7), lambda sgd: peers.StepLR(sgd, 7)),
        (opt.Exponential(0.4, 0.9, steps=1), lambda sgd: peers.ExponentialLR(sgd, 0.9)),
        (opt.Cosine(0.4, steps=23, warmup=5, final=0.01), warmed_up),
        (opt.OneCycle(0.4, steps=23), lambda sgd: peers.OneCycleLR(sgd, 0.4, 23)),
        (
            opt.OneCycle(0.4, steps=23, pct_start=0.5, anneal_strategy="linear"),
            lambda sgd: peers.OneCycleLR(sgd, 0.4, 23, pct_start=0.5, anneal_strategy="linear"),
        ),
    ]:
        sgd = torch.optim.SGD([torch.zeros(1)], 0.4, momentum=0.9)
        peer, (group,) = make(sgd), sgd.param_groups
        for step in range(23):
            assert schedule(step) == pytest.approx(group["lr"], rel=1e-9)
            if isinstance(schedule, opt.OneCycle):
                assert schedule.momentum()(step) == pytest.approx(group["momentum"], rel=1e-9)
            sgd.step()
            peer.step()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: opt.Cosine(0.1), TypeError, "either steps or epochs"),
        (lambda: opt.Cosine(0.1, steps=1, epochs=1), TypeError, "either steps or epochs"),
        (lambda: opt.Piecewise([1, 2], epochs=[1, 2]), ValueError, "need 3 values"),
        (lambda: opt.Piecewise([1, 2, 3], epochs=[2, 1]), ValueError, "in order"),
        (lambda: opt.Cosine(1, steps=3, warmup=3), ValueError, "leaves none"),
        (lambda: opt.OneCycle(1, steps=3, anneal_strategy="exp"), ValueError, "'cos' or 'linear'"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
