"""Parameter groups, Muon, L-BFGS, the plateau schedule and the average of the weights."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import callback, layer, loss, opt, tensor

X = np.random.default_rng(0).standard_normal((24, 3), np.float32)
Y = np.sin(X.sum(1, keepdims=True))
SHAPES = (4, 3), (3, 5), (5,)


def curved(parameters):
    a, b, c = parameters
    return ((a @ b).sin() - c * c + 0.3).square().sum() + (a * a).sum() / 9


def both_ways(make, steps=5, shapes=SHAPES, objective=curved, closure=False):
    """`make` is given our module of optimizers or PyTorch's, and the parameters."""
    torch, results = pytest.importorskip("torch"), []
    for module, convert in (opt, tensor.from_numpy), (torch.optim, torch.tensor):
        random = np.random.default_rng(0)
        parameters = [convert(random.normal(size=n), requires_grad=True) for n in shapes]
        optimizer = make(module, parameters)

        def evaluate(optimizer=optimizer, parameters=parameters):
            optimizer.zero_grad()
            (value := objective(parameters)).backward()
            return value

        for step in range(steps):
            optimizer.step(evaluate) if closure else (evaluate(), optimizer.step())
            if step == 2 and not closure:
                optimizer.param_groups[-1]["lr"] /= 3
        results.append(np.concatenate([np.ravel(p.detach()) for p in parameters]))
    return results


@pytest.mark.parametrize(
    ("names", "own"),
    [
        (("SGD", "SGD"), {"momentum": 0.9, "nesterov": True}),
        (("Adam", "Adam"), {"betas": (0.5, 0.8), "amsgrad": True}),
        (("AdamW", "AdamW"), {"eps": 0.1}),
        (("RMSProp", "RMSprop"), {"centered": True, "alpha": 0.5}),
        (("AdaGrad", "Adagrad"), {"eps": 0.1}),
    ],
)
def test_groups_are_pytorchs(names, own):
    def make(module, parameters):
        last = {"params": parameters[2], "lr": 0.02, "weight_decay": 0.3, **own}
        return getattr(module, names[module is not opt])(
            [{"params": parameters[:2]}, last], lr=0.01
        )

    assert_allclose(*both_ways(make), 1e-10)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_is_pytorchs_but_for_its_bfloat16(options, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    found = both_ways(
        lambda module, parameters: module.Muon(parameters, lr=0.05, **options),
        shapes=SHAPES[:2],
        objective=lambda parameters: curved([*parameters, 0.5]),
    )
    assert_allclose(*found, 1e-9)


def test_muon_gives_the_rest_to_adamw():
    def make(module, parameters):
        if module is not opt:
            return module.AdamW(parameters, lr=0.05, weight_decay=0.1)
        return opt.Muon([{"params": parameters, "orthogonalize": False}], lr=0.05)

    assert_allclose(*both_ways(make), 1e-10)


@pytest.mark.parametrize("history_size", [3, 100])
def test_lbfgs_is_pytorchs(history_size):
    options = {"lr": 0.3, "max_iter": 4, "history_size": history_size}
    found = both_ways(lambda module, given: module.LBFGS(given, **options), steps=4, closure=True)
    assert_allclose(*found, 1e-7)


def test_lbfgs_with_a_search_and_groups_finds_the_minimum(rng):
    a, b = rng.normal(size=(30, 6)) * np.logspace(0, 2, 6), rng.normal(size=30)
    first, second = (tensor.zeros(3, "float64", requires_grad=True) for _ in range(2))
    groups = [{"params": first, "weight_decay": 5.0}, {"params": second, "lr": 0.01}]
    lbfgs = opt.LBFGS(groups, max_iter=100, tolerance_change=0, line_search_fn="strong_wolfe")

    def closure():
        lbfgs.zero_grad()
        (value := (a @ tensor.concatenate([first, second]) - b).square().sum() / 2).backward()
        return value

    lbfgs.step(closure)
    expected = np.linalg.solve(a.T @ a + np.diag([5, 5, 5, 0, 0, 0]), a.T @ b)
    assert_allclose([*first.tolist(), *second.tolist()], expected, 1e-6)


def test_plateau_is_pytorchs(rng):
    torch = pytest.importorskip("torch")
    options = {"factor": 0.5, "patience": 1, "threshold": 0.1, "cooldown": 2, "min_lr": 0.02}
    for mode in ("min", "max"):
        sgd = torch.optim.SGD([torch.zeros(1)], lr=1)
        theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, mode, **options)
        ours = opt.Plateau(1, mode=mode, **options)
        for value in rng.uniform(1, 2, 40):
            theirs.step(value)
            assert ours.step(value) == sgd.param_groups[0]["lr"]


def test_ema_is_pytorchs_and_can_be_replayed():
    torch = pytest.importorskip("torch")
    dense, theirs = layer.Linear(3, 1, bias=False), torch.nn.Linear(3, 1, bias=False)
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    averaged = torch.optim.swa_utils.AveragedModel(theirs, multi_avg_fn=update)
    ema, debiased = callback.EMA(0.8), callback.EMA(0.8, debias=True)
    step = cs.graph.replay(lambda: (ema.update(dense), debiased.update(dense)))
    for row in X:
        dense.weight.set_value(row), theirs.weight.data.copy_(torch.tensor(row))
        step(), averaged.update_parameters(theirs)
    with ema.applied(dense):
        assert_allclose(dense.weight.detach(), averaged.module.weight.detach(), 1e-5)
    assert_allclose(dense.weight.detach()[0], X[-1])
    debiased.copy_to(dense)
    assert_allclose(dense.weight.detach()[0], np.average(X, 0, 0.8 ** np.arange(24)[::-1]), 1e-5)


def network():
    cs.seed(0)
    return cs.FeedForwardNet([layer.Linear(3, 8), layer.Tanh(), layer.Linear(8, 1)])


def grouped(kind, net, **own):
    return kind([{"params": net[0].parameters()}, {"params": net[2].parameters(), **own}], lr=0.05)


class Meddler(callback.Callback):
    def on_epoch_end(self, model, history):
        if len(history) == 1:
            model.optimizer.param_groups[-1]["weight_decay"] = 0.25
        model.optimizer.weight_decay = len(history) / 100


OPTIMIZERS = {
    "groups": lambda net: grouped(opt.Adam, net, lr=opt.Step(0.1, 0.5, steps=4), amsgrad=True),
    "plateau": lambda net: grouped(opt.SGD, net, lr=opt.Plateau(0.1, patience=0, threshold=0.9)),
    "muon": lambda net: opt.Muon(lr=0.02, constraint=opt.ClipGlobalNorm(0.1)),
    "lbfgs": lambda net: opt.LBFGS(max_iter=3, history_size=4, line_search_fn="strong_wolfe"),
    "distributed": lambda net: opt.DistOpt(grouped(opt.SGD, net, momentum=0.5)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("error")
def test_fit_is_the_same_eagerly_replayed_and_resumed(name, tmp_path):
    def run(use_graph, *stops, **options):
        for epochs in stops:
            net = network()
            net.compile(OPTIMIZERS[name](net), loss.MSE()).use_graph = use_graph
            options |= {"batch_size": 12, "validation": (X, Y), "verbose": False}
            history = net.fit(
                X, Y, epochs=epochs, callbacks=[Meddler(), callback.EMA(0.5)], **options
            )
        assert history[-1]["val_loss"] == pytest.approx(net.evaluate(X, Y)["loss"])
        assert history[-1]["loss"] < history[0]["loss"]
        return copy.deepcopy(net).predict(X), net.optimizer.param_groups[-1]["lr"]

    (eager, _), (replayed, lr) = run(False, 5), run(True, 5)
    assert_allclose(replayed, eager, 1e-4, 1e-5)
    resumed, _ = run(True, 2, 3, 5, checkpoint=tmp_path / "run", resume=True)
    assert resumed.tolist() == replayed.tolist()
    assert name != "plateau" or lr(0) == pytest.approx(1e-5)


def test_a_resumed_run_must_have_the_same_groups(tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True, "verbose": False}
    net = network()
    net.compile(grouped(opt.SGD, net, lr=0.1), loss.MSE()).fit(X, Y, **options)
    for optimizer in grouped(opt.SGD, net, lr=0.2), opt.SGD(net.parameters(), lr=0.05):
        with pytest.raises(ValueError, match=r"lr of group 1 was 0\.1 and is now"):
            net.compile(optimizer, loss.MSE()).fit(X, Y, epochs=2, **options)


def test_muon_skips_a_step_that_overflows():
    net = network().compile(opt.Muon(lr=0.05), loss.MSE(), mixed_precision="float16")
    before = net[0].weight.tolist()
    net.train_on_batch(X, Y * 1e3)
    assert net[0].weight.tolist() == before
    assert not net.optimizer.state_dict()["0.velocity"].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: opt.SGD([{"params": p, "betas": 1}]), "a group has no setting 'betas'"),
        (lambda p: opt.SGD([{"params": p, "lr": -1}]), "lr must be"),
        (lambda p: opt.SGD([{"params": p}, p]), 'must be a dict with "params"'),
        (lambda p: opt.SGD([{"params": p}] * 2), "in more than one group"),
        (lambda p: opt.SGD([{"params": p, "constraint": opt.ClipGlobalNorm(1)}]), "all the groups"),
        (lambda p: opt.LBFGS([{"params": p, "max_iter": 1}]), "they share max_iter"),
        (lambda p: opt.LBFGS([p]).step(lambda: None), "must return the loss"),
        (lambda p: opt.DistOpt(opt.LBFGS([p])), "only a part"),
    ],
)
def test_errors(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(tensor.ones(1, requires_grad=True))


def test_lbfgs_crosses_a_long_flat_stretch():
    x = tensor.from_numpy([0.0, 1.0], requires_grad=True)
    lbfgs = opt.LBFGS([x], line_search_fn="strong_wolfe")

    def closure():
        lbfgs.zero_grad()
        (value := ((x - 1e4) ** 2 + 1).sqrt().sum()).backward()
        return value

    for _ in range(10):
        lbfgs.step(closure)
    assert x.tolist() == pytest.approx([1e4, 1e4])
