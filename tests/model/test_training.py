"""compile, fit, train_on_batch, evaluate and predict."""

import copy
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import cysinga as cs
from cysinga import layer, loss, metric, opt, tensor


class Spy(layer.Layer):
    """Notes the first feature of every sample that passes, by mode."""

    def __init__(self):
        super().__init__()
        self.seen = {True: [], False: []}

    def forward(self, x):
        self.seen[self.training] += tensor.to_numpy(x)[:, 0].tolist()
        return x


def classifier(*front, lr=0.1, **options):
    net = cs.FeedForwardNet([*front, layer.Linear(3)])
    return net.compile(opt.SGD(lr=lr, **options), loss.SoftmaxCrossEntropy(), metric.Accuracy())


def numbered(count):
    return np.arange(count, dtype=np.float32)[:, None], np.arange(count) % 3


@pytest.fixture
def problem(rng):
    return rng.normal(size=(25, 4)).astype(np.float32), rng.integers(0, 3, 25)


def test_fit_matches_softmax_regression_written_out(problem, weights_of):
    x, y = problem
    net = classifier(lr=opt.Piecewise([0.3, 0.1], steps=[4]), momentum=0.5).build((1, 4))
    weights = np.column_stack(list(weights_of(net).values())).astype(float)
    history = net.fit(x, y, epochs=2, batch_size=10, shuffle=False, validation=(x, y))

    inputs, velocity, rates = np.column_stack([x, np.ones(25)]), 0, iter([0.3] * 4 + [0.1] * 2)

    def probabilities(rows):
        scores = np.exp(inputs[rows] @ weights.T)
        return scores / scores.sum(1, keepdims=True)

    for record in history:
        seen = []
        for rows in (slice(0, 10), slice(10, 20), slice(20, 25)):
            seen.append(p := probabilities(rows))
            velocity = 0.5 * velocity + (p - np.eye(3)[y[rows]]).T @ inputs[rows] / len(p)
            weights = weights - next(rates) * velocity
        for prefix, p in (("", np.concatenate(seen)), ("val_", probabilities(slice(None)))):
            assert record[prefix + "loss"] == pytest.approx(-np.log(p[range(25), y]).mean(), 1e-5)
            assert record[prefix + "accuracy"] == pytest.approx((p.argmax(1) == y).mean(), 1e-12)
    assert_allclose(net[0].weight, weights[:, :4], atol=1e-6)
    assert " ".join(history[0]) == "epoch lr loss accuracy val_loss val_accuracy seconds"


@pytest.mark.parametrize("convert", [np.asarray, tensor.from_numpy, np.ndarray.tolist])
@pytest.mark.parametrize("count", [7, 1050])
def test_every_sample_is_used_once(count, convert):
    x, y = map(convert, numbered(count))
    net, everything = classifier(spy := Spy(), lr=0.0), list(range(count))
    history = net.fit(x, y, epochs=2, batch_size=100)
    first, second = spy.seen[True][:count], spy.seen[True][count:]
    assert sorted(first) == sorted(second) == everything
    assert everything != first != second
    assert net.evaluate(x, y, batch_size=100) == pytest.approx(
        {name: history[0][name] for name in ("loss", "accuracy")}, rel=1e-5
    )
    assert net.predict(x, batch_size=100).shape == (count, 3)
    assert spy.seen[False] == everything * 2


def test_a_split_is_scattered_disjoint_and_the_same_each_time():
    held_out = []
    for seed in (1, 2):
        cs.seed(seed)
        classifier(spy := Spy(), lr=0.0).fit(*numbered(100), validation=0.2)
        assert sorted(spy.seen[True] + spy.seen[False]) == list(range(100))
        held_out.append(spy.seen[False])
    assert held_out[0] == held_out[1]
    assert len(held_out[0]) == 20
    assert min(held_out[0]) < 30 < 70 < max(held_out[0])


def test_a_seed_decides_every_bit(rng, weights_of):
    x, y = rng.integers(0, 256, (40, 3, 8, 8), dtype=np.uint8), rng.integers(0, 3, 40)

    def trained(seed):
        cs.seed(seed)
        front = [layer.Conv2d(8, 3), layer.BatchNorm2d(), layer.Dropout(), layer.Flatten()]
        net = classifier(*front, lr=0.01, momentum=0.9)
        net.fit(x, y, epochs=2, batch_size=16)
        return weights_of(net)

    assert_equal(trained(1), trained(1))
    assert not np.array_equal(trained(1)["4.weight"], trained(2)["4.weight"])


def test_a_second_fit_continues_the_schedule(problem, capsys):
    net = classifier(lr=lambda epoch: 1 / 2**epoch)
    history = net.fit(*problem, epochs=2, verbose=False) + net.fit(*problem)
    assert [(r["epoch"], r["lr"]) for r in history] == [(1, 1), (2, 0.5), (3, 0.25)]
    printed = capsys.readouterr()
    assert printed.out.startswith("epoch 3/3  lr 2.50e-01  loss ")
    assert (printed.out.count("\n"), printed.err) == (1, "")


def test_modes_are_set_and_restored_even_after_an_error(problem):
    x, y = problem
    net = classifier(spy := Spy(), layer.Dropout())
    spy.eval()
    net.train_on_batch(x, y)
    assert len(spy.seen[True]) == 25
    assert_array_equal(net.predict(x), net.predict(x))
    with pytest.raises((ValueError, IndexError), match="label"):
        net.fit(x, y + 5)
    assert [part.training for part in net] == [False, True, True]


def test_threads_can_share_a_model_for_prediction(problem):
    net = classifier(layer.Dropout())
    expected = net.predict(problem[0], batch_size=1)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: net.predict(problem[0], batch_size=1), range(100)):
            assert_array_equal(found, expected)


def test_a_frozen_part_keeps_weights_and_statistics(rng, weights_of):
    x, y = rng.normal(size=(8, 2, 3, 3)), rng.integers(0, 3, 8)
    body = cs.FeedForwardNet([layer.Conv2d(2, 1), layer.BatchNorm2d(), layer.Flatten()])
    net = classifier(body, momentum=0.9, weight_decay=0.1)
    net.fit(x, y)
    frozen, head = weights_of(body.freeze()), weights_of(net[1])
    net.fit(x, y)
    assert_equal(weights_of(body), frozen)
    assert (weights_of(net[1])["weight"] != head["weight"]).all()
    body.unfreeze()
    net.fit(x, y)
    assert all((now != frozen[name]).all() for name, now in weights_of(body).items())
    with pytest.raises(ValueError, match="frozen"):
        net.freeze().fit(x, y)


def test_layers_that_arrive_after_compile_are_trained(problem):
    class Stack(cs.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [layer.Linear(4)]
            self.head = layer.Linear(3)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    def is_trained(dense):
        before = tensor.to_numpy(dense.weight)
        net.train_on_batch(*problem)
        return (tensor.to_numpy(dense.weight) != before).all()

    net = Stack().compile(opt.SGD(lr=0.1, momentum=0.9), loss.SoftmaxCrossEntropy())
    appended, swapped, head = layer.Linear(4, 4), layer.Linear(4, 4), layer.Linear(4, 3)
    net.train_on_batch(*problem)
    net.blocks.append(appended)
    assert is_trained(appended)
    net.blocks[1] = swapped
    assert is_trained(swapped)
    net.head = head
    assert is_trained(head)
    assert not is_trained(appended)


def test_a_hand_written_loop_gives_the_same_weights(problem, weights_of):
    x, y = map(tensor.from_numpy, problem)
    net = classifier(momentum=0.9)
    values = [net.train_on_batch(x, y) for _ in range(3)]
    cs.seed(0)
    twin = cs.FeedForwardNet([layer.Linear(4, 3)])
    sgd = opt.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    for batch_loss, accuracy in values:
        sgd.zero_grad()
        value = loss.SoftmaxCrossEntropy()(scores := twin(x), y)
        value.backward()
        sgd.step()
        assert (batch_loss.item(), batch_loss.requires_grad) == (value.item(), False)
        assert accuracy.item() == metric.Accuracy()(scores, y).item()
    assert_equal(weights_of(net), weights_of(twin))


def test_an_optimizer_with_its_own_parameters_trains_only_those(problem):
    net = cs.FeedForwardNet([layer.Linear(4, 4), layer.Linear(4, 3)])
    before = [tensor.to_numpy(dense.weight) for dense in net]
    net.compile(opt.SGD(net[1].parameters(), lr=0.1), loss.SoftmaxCrossEntropy()).fit(*problem)
    assert [np.array_equal(d.weight, w) for d, w in zip(net, before, strict=True)] == [True, False]


def test_several_inputs_and_outputs(rng):
    class Both(cs.Model):
        def forward(self, a, b):
            return {"sum": a + b, "difference": a - b}

    a, b = rng.normal(size=(2, 9, 2))
    for inputs in ((a, b), {"b": b, "a": a}):
        assert_equal(Both().predict(inputs, batch_size=4), {"sum": a + b, "difference": a - b})
    net = Both().compile(None, lambda out, t: loss.MSE(reduction="none")(out["sum"], t[0] * t[1]))
    expected = ((a + b - a * b) ** 2).mean()
    assert net.evaluate((a, b), (a, b), batch_size=4) == {"loss": pytest.approx(expected)}


def test_no_metric_or_several(problem):
    def largest(outputs, _):
        return tensor.max(outputs, axis=1)

    net, objective = classifier(), loss.SoftmaxCrossEntropy()
    assert net.compile(opt.SGD(), objective).train_on_batch(*problem)[1] is None
    net.compile(opt.SGD(), objective, [metric.Accuracy(top_k=3), largest])
    assert net.train_on_batch(*problem)[1][0].item() == 1
    means = net.evaluate(*problem, batch_size=7)
    assert list(means) == ["loss", "top3_accuracy", "largest"]
    assert means["largest"] == pytest.approx(net.predict(problem[0]).max(1).mean())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64", ">i4"])
def test_labels_of_any_integer_type(dtype, problem):
    x, y = problem
    net = classifier()
    assert net.evaluate(x, y.astype(dtype)) == net.evaluate(x, y)


def test_the_data_is_never_copied_whole():
    x, y = np.zeros((4000, 2000), np.uint8), np.zeros(4000, np.int64)
    net = classifier()
    net.fit(x[:4], y[:4], validation=0.5)
    tracemalloc.start()
    try:
        net.fit(x, y, batch_size=100, validation=0.25)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_a_dropped_model_is_freed_without_the_collector(problem):
    net = classifier(momentum=0.9)
    net.fit(*problem)
    weight = weakref.ref(net[0].weight)
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net, x, y: net.fit(x, y[:-1]), ValueError, r"fit: .*\(25, 4\), \(24,\)"),
        (lambda net, x, y: net.fit(x, y, validation=(x, y[1:])), ValueError, "fit: validation"),
        (lambda net, x, y: net.fit(x, y, validation=0.001), ValueError, "0 of 25"),
        (lambda net, x, y: net.fit(x, y, validation=x), TypeError, "pair or a fraction"),
        (lambda net, x, y: net.fit(x, y, batch_size=0), ValueError, "batch_size"),
        (lambda net, x, y: net.fit(x, y.astype(str)), TypeError, "numbers"),
        (lambda net, x, y: net.fit(x * np.nan, y), ValueError, "became nan in epoch 1"),
        (lambda net, x, y: net.train_on_batch(x[:0], y[:0]), ValueError, "no samples"),
        (lambda net, x, y: net.evaluate(x[:0], y[:0]), ValueError, "no samples"),
        (lambda net, x, y: net.predict(np.ma.masked_less(x, 0)), ValueError, "masked"),
        (lambda net, x, y: cs.FeedForwardNet().fit(x, y), ValueError, "call compile"),
        (lambda net, x, y: cs.FeedForwardNet().evaluate(x, y), ValueError, "call compile"),
        (lambda net, x, y: net.compile(opt.SGD(), loss.MSE), TypeError, r"write MSE\(\)"),
        (lambda net, x, y: net.compile("sgd", loss.MSE()), TypeError, "optimizer"),
        (lambda net, x, y: net.compile(None, loss.MSE(), "accuracy"), TypeError, "a metric"),
        (lambda net, x, y: net.compile(None, max, [min, min]), ValueError, "'min' is taken"),
        (lambda net, x, y: net.compile(None, np.ones).fit(x, y), ValueError, "no optimizer"),
        (lambda net, x, y: net.compile(None, lambda o, _: o).evaluate(x, y), ValueError, "25, 3"),
    ],
)
def test_mistakes_are_named(call, error, message, problem):
    with pytest.raises(error, match=message):
        call(classifier(), *problem)


def test_an_optimizer_serves_one_model():
    first, second = (cs.FeedForwardNet([layer.Linear(1, 1)]) for _ in range(2))
    first.compile(sgd := opt.SGD(), loss.MSE()).compile(sgd, loss.SquaredError())
    with pytest.raises(ValueError, match="another model"):
        second.compile(sgd, loss.MSE())
    with pytest.raises(ValueError, match="none of"):
        second.compile(opt.SGD(first.parameters()), loss.MSE())


def test_a_double_softmax_or_sigmoid_is_pointed_out():
    net = cs.FeedForwardNet([layer.Linear(3), layer.Softmax()])
    with pytest.warns(UserWarning, match="ends in Softmax"):
        net.compile(opt.SGD(), loss.SoftmaxCrossEntropy())
    with pytest.warns(UserWarning, match="ends in Sigmoid"):
        cs.FeedForwardNet([layer.Sigmoid()]).compile(None, loss.BinaryCrossEntropyWithLogits())


def test_an_optimizer_whose_parameters_were_replaced_is_refused():
    net = cs.FeedForwardNet([layer.Linear(3, 4), layer.Linear(4, 2)])
    net.compile(opt.SGD(net.parameters()), loss.SoftmaxCrossEntropy())
    x, y = np.ones((5, 3), "float32"), np.zeros(5, "int64")
    net.train_on_batch(x, y)
    net[-1] = layer.Linear(4, 2)
    with pytest.raises(ValueError, match="parameters that the model no longer has"):
        net.train_on_batch(x, y)


def test_a_layer_added_after_the_optimizer_was_given_the_parameters(net, fit):
    fit(net.compile(opt.SGD(net.parameters()), loss.SoftmaxCrossEntropy()))
    fit(net.add(layer.Linear(3, 3).freeze()))
    with pytest.raises(ValueError, match="has gained parameters"):
        fit(net.unfreeze())


def test_a_shallow_copy_does_not_train_the_original_instead(net, fit):
    twin = copy.copy(net)
    twin[-1] = layer.Linear(5, 3)
    assert twin[0] is net[0]
    assert twin[-1] is not net[-1]
    with pytest.raises(ValueError, match="call compile first"):
        fit(twin)


def test_a_second_fit_after_the_rate_has_come_down_to_zero(net, fit):
    net.optimizer.lr = opt.Cosine(0.1, epochs=1)
    fit(net)
    with pytest.warns(UserWarning, match="nothing will be learnt"):
        fit(net)


def test_layers_made_inside_forward(fit):
    class Forgetful(cs.Model):
        def forward(self, x):
            return layer.Linear(3)(x)

    with pytest.raises(ValueError, match="made inside forward"):
        fit(Forgetful().compile(opt.SGD(), loss.SoftmaxCrossEntropy()))


def test_scores_and_targets_that_are_not_probabilities():
    x, labels = np.random.default_rng(0).normal(size=(16, 3)).astype("float32"), np.arange(16) % 2
    net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
    for targets in (np.eye(2)[labels] * 2 - 1, np.eye(2)[labels] * 255):
        with pytest.raises(ValueError, match="targets must be from 0 to 1"):
            net.fit(x, targets, verbose=False)
    net.fit(x, np.eye(2)[labels] * (1 + 1e-6), verbose=False)
    with pytest.raises(ValueError, match="raw scores need SoftmaxCrossEntropy"):
        net.compile(opt.SGD(lr=0.1), loss.CrossEntropy()).fit(x, labels, verbose=False)


@pytest.mark.parametrize("kind", [loss.SoftmaxCrossEntropy, loss.CrossEntropy])
def test_cross_entropy_of_a_single_score(kind):
    with pytest.raises(ValueError, match="use BinaryCrossEntropyWithLogits"):
        kind()(tensor.ones((4, 1)), tensor.zeros((4, 1)))
