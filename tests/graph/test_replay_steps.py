"""Steps that users write: the state that they depend on, change and share."""

import collections
import functools
import operator
import random
import signal
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from replaying import arrays, assert_same, operations, same_both_ways

import cysinga as cs
from cysinga import autograd, functional, graph, layer, opt, tensor

SCALE = 1.0
settings = types.ModuleType("settings")


def learner(**options):
    net = layer.Linear(4, 3)
    return net, opt.SGD(net.parameters(), **{"lr": 0.1, "momentum": 0.9, **options})


def batch():
    return tensor.randn((5, 4)), tensor.randint(0, 3, 5)


def cost(net, x, y):
    value = functional.softmax_cross_entropy(net(x), y)
    value.backward()
    return value


def test_a_training_step_runs_its_python_once_and_follows_its_schedule(capsys):
    def scenario():
        net, sgd = learner(lr=opt.Cosine(0.5, steps=12))

        @graph.replay
        def step(x, y):
            print(end=".")
            for _ in range(2):
                sgd.zero_grad()
                value = cost(net, x, y)
                sgd.step()
            return value

        for _ in range(6):
            yield step(*arrays(batch())), net.state_dict(), sgd.steps

    same_both_ways(scenario)
    assert capsys.readouterr().out == "." * (6 + 2)  # the first step also makes the velocities


@pytest.mark.parametrize("keeps", [False, True])
def test_gradients_accumulate(keeps):
    def scenario():
        net, sgd = learner()
        step, update, kept = graph.replay(functools.partial(cost, net)), graph.replay(sgd.step), []
        for call in range(1, 13):
            yield step(*batch()), net.weight.grad, kept
            kept += [net.weight.grad] * keeps
            if call % 3 == 0:
                update()
                sgd.zero_grad()
        yield net.state_dict()

    same_both_ways(scenario)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_update_alone_follows_the_parameters(compiled):
    def scenario():
        net = cs.FeedForwardNet([layer.Linear(4, 3)])
        sgd = opt.SGD(None if compiled else net.parameters(), lr=0.1)
        net.compile(sgd, cs.loss.SoftmaxCrossEntropy())
        update = graph.replay(sgd.step)
        for call in range(6):
            net[0].bias.requires_grad = call > 1
            if call == 4:
                net.add(layer.Linear(3, 3))
            sgd.zero_grad()
            cost(net, *batch())
            yield update(), net.state_dict()

    same_both_ways(scenario)


def test_a_gradient_that_is_also_an_argument():
    def scenario():
        weight = layer.Parameter(tensor.randn(4))

        @graph.replay
        def step(x):
            before = x * 2
            weight.sum().backward()
            return before + 1

        for _ in range(3):
            yield step(tensor.randn(4))
        yield step(weight.grad), weight.grad

    same_both_ways(scenario)


class Options:
    scale = 1.0

    def method(self):
        return self.scale

    @property
    def derived(self):
        return SCALE


def global_scale():
    return SCALE


class Scaling(autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * SCALE


def set_global(value):
    globals()["SCALE"] = value


def held_in(holder, read, write):
    return lambda x: x * read(holder), lambda value: write(holder, value)


def in_item(holder, key):
    return held_in(holder, lambda h: h[key], lambda h, value: operator.setitem(h, key, value))


def in_attribute(holder, read=lambda h: h.scale):
    return held_in(holder, read, lambda h, value: setattr(h, "scale", value))


def in_closure():
    scale = None

    def write(value):
        nonlocal scale
        scale = value

    return lambda x: x * scale, write


STATE = {
    "global": lambda: (lambda x: x * SCALE, set_global),
    "helper's global": lambda: (lambda x: x * global_scale(), set_global),
    "property's global": lambda: held_in(
        Options(), lambda h: h.derived, lambda _, v: set_global(v)
    ),
    "Function's global": lambda: (lambda x: Scaling.apply(x), set_global),
    "inner step's global": lambda: (graph.replay(lambda x: x * SCALE), set_global),
    "closure": in_closure,
    "dict": lambda: in_item({}, "scale"),
    "list": lambda: in_item([0], 0),
    "deque": lambda: in_item(collections.deque([0]), 0),
    "array": lambda: in_item(np.zeros(2), 1),
    "set": lambda: held_in(set(), sum, lambda h, value: (h.clear(), h.add(value))),
    "namespace": lambda: in_attribute(types.SimpleNamespace()),
    "object": lambda: in_attribute(Options(), lambda h: h.method()),
    "class": lambda: in_attribute(type("Local", (Options,), {}), lambda h: h().scale),
    "module": lambda: in_attribute(settings),
    "layer": lambda: in_attribute(layer.Layer()),
    "tensor": lambda: held_in(tensor.zeros(()), lambda h: h, tensor.Tensor.set_value),
    "replaced tensor": lambda: held_in(
        {}, lambda h: h["t"], lambda h, v: h.update(t=tensor.full(3, v))
    ),
}


@pytest.mark.parametrize("place", STATE)
def test_state_that_changes_between_calls_is_seen(place):
    function, write = STATE[place]()
    step, x = graph.replay(lambda x: function(x) + 1), tensor.ones(3)
    for value in (2.0, 2.0, 3.0, 2.0, -5.0):
        write(value)
        assert operations(lambda: step(x)) == {"multiply + add"}
        assert step(x).tolist() == [value + 1] * 3


def test_attributes_that_the_step_does_not_name_may_change():
    class Trainer:
        def __init__(self):
            self.history, self.scale = [], 2

        @graph.replay
        def step(self, x):
            return x * self.scale

    trainer = Trainer()
    for _ in range(30):
        trainer.history.append(trainer.step(tensor.ones(2)))


def test_arguments_that_are_not_tensors():
    def scenario():
        step = graph.replay(lambda x, by, *, options: {"y": [x * by * options.scale], "by": by})
        for by in (1, 1.0, True, 0.0, -0.0, np.float32(2), 1):
            options = Options()
            options.scale = len(repr(by))
            yield step(tensor.arange(3), by, options=options)

    same_both_ways(scenario)


EFFECTS = {
    "counts": lambda state, x: state.update(calls=state["calls"] + 1),
    "appends": lambda state, x: state["log"].append(x * 2),
    "carries": lambda state, x: state.update(h=state["h"] * 0.5 + x),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_step_that_changes_python_state_runs_every_time(effect):
    def scenario():
        state = {"calls": 0, "log": [], "h": tensor.zeros(3)}
        step = graph.replay(
            lambda x: (EFFECTS[effect](state, x), x + state["h"] + state["calls"])[1]
        )
        for _ in range(16):
            yield step(tensor.randn(3)), state

    same_both_ways(scenario, "keeps changing")


@pytest.mark.parametrize("what", [lambda x: x, lambda x: x[1:], lambda x: x * 2])
def test_a_tensor_that_is_stored_out_of_sight(what):
    class Log:
        _unwatched = ("entry",)

        def __init__(self):
            self.entry = None

    def scenario():
        log = Log()
        step = graph.replay(lambda x: setattr(log, "entry", what(x)))
        for _ in range(3):
            yield step(tensor.randn(3)), log.entry

    same_both_ways(scenario)


def test_a_stored_result_can_go_backward_later():
    def scenario():
        (net, _), log = learner(), []
        step = graph.replay(lambda x: log.append(tensor.tanh(net(x)).sum()))
        for _ in range(2):
            step(batch()[0])
            log.pop().backward()
            yield net.weight.grad

    same_both_ways(scenario)


def test_a_list_or_dict_argument_that_the_step_changes():
    def scenario():
        @graph.replay
        def step(log, state):
            log.append(state["h"])
            state["h"] = state["h"] * 2

        for _ in range(3):
            log, state = [], {"h": (first := tensor.randn(2))}
            step(log, state)
            yield log, state, log[0] is first

    same_both_ways(scenario, "changes a list or dict")


def test_an_argument_that_the_step_differentiates_by():
    def scenario():
        @graph.replay
        def step(x):
            x.requires_grad = True
            (x * x).sum().backward()

        for _ in range(3):
            step(x := tensor.randn(3))
            yield x.grad

    same_both_ways(scenario, "gradient or history of an argument")


def test_a_history_that_grows_outside_the_step():
    def scenario():
        weight, total = layer.Parameter(tensor.ones(3)), tensor.zeros(3)
        step = graph.replay(lambda: (operator.iadd(total, weight), None)[1])
        step(), step(), step()
        total.sum().backward()
        yield weight.grad

    same_both_ways(scenario, "gives a history")


@pytest.mark.parametrize("name", ["lr", "momentum", "steps", "epoch"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_step_that_uses_the_optimizers_rates_or_clock(name, writes):
    def scenario():
        net, sgd = learner()

        @graph.replay
        def step(x, y, value):
            if writes:
                setattr(sgd, name, value)
            sgd.zero_grad()
            cost(net, x if writes else x * getattr(sgd, name), y)
            sgd.step()

        for value in (0.5, 0.5, 0.5, 0.25, 0.5):
            setattr(sgd, name, value + 0.125)
            yield step(*batch(), value), net.state_dict(), sgd.steps, sgd.epoch

    same_both_ways(scenario, f"optimizer's {name}")


def drawing_from(make):
    generator = make(0)
    return lambda: generator.random()


HOST_DRAWS = {
    "random": lambda: random.seed(0) or (lambda: random.random()),
    "np.random": lambda: np.random.seed(0) or (lambda: np.random.rand()),
    "Generator": lambda: drawing_from(np.random.default_rng),
    "bound": lambda: np.random.default_rng(0).random,
    "Random": lambda: drawing_from(random.Random),
}


@pytest.mark.parametrize("source", HOST_DRAWS)
def test_random_numbers_from_the_host(source):
    def scenario():
        draw = HOST_DRAWS[source]()
        step = graph.replay(lambda x: x * draw())
        for _ in range(3):
            yield step(tensor.ones(2))

    same_both_ways(scenario, "draws random numbers")


def profiled(x):
    with cs.profile():
        return x + 1


CROSSINGS = {
    "item": (lambda x: x + x.sum().item(), "reads"),
    "asarray": (lambda x: x + float(np.asarray(x)[0]), "reads"),
    "dlpack": (lambda x: x + float(np.from_dlpack(x)[0]), "reads"),
    "repr": (repr, "reads"),
    "from_numpy": (lambda x: x + np.ones(3, "float32"), "makes a tensor"),
    "profile": (profiled, "profile"),
    "result": (lambda x: range(len(x)), "returns a range"),
}


@pytest.mark.parametrize("crossing", CROSSINGS)
def test_what_cannot_be_replayed_runs_eagerly_with_one_warning(crossing):
    function, warning = CROSSINGS[crossing]

    def scenario():
        step = graph.replay(lambda x: function(functional.dropout(x) * 2))
        for size in (3, 3, 3):
            yield step(tensor.randn(size))

    same_both_ways(scenario, warning)


def test_a_forward_alone_keeps_its_history():
    def scenario():
        net, _ = learner()
        step = graph.replay(net)
        for _ in range(3):
            yield cost(step, *batch()), net.weight.grad

    same_both_ways(scenario, "use no_grad")


def borrowed(x):
    return tensor.from_dlpack(np.asarray(x))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[::-1], borrowed])
@pytest.mark.parametrize("pair", ["two arguments", "written state", "read state"])
def test_an_argument_that_shares_memory(pair, alias, first):
    def scenario():
        state = tensor.randn(4)

        def change(written, read):
            before = read * 2
            written += 1
            return before + 1

        step = graph.replay(
            {
                "two arguments": change,
                "written state": lambda a, b: change(state, b),
                "read state": lambda a, b: change(a, state),
            }[pair]
        )
        for shared in (first, True, False, True):
            a = state if shared and pair == "read state" else tensor.randn(4)
            b = (a if pair == "two arguments" else state) if shared else tensor.randn(4)
            a, b = (alias(a), b) if pair == "read state" else (a, alias(b))
            yield step(a, b), a, b, state

    # One tensor that is given twice has a recording of its own.
    is_one = alias(probe := tensor.zeros(1)) is probe
    warns = {"two arguments": first and not is_one, "read state": first or is_one}.get(pair, first)
    same_both_ways(scenario, "reaches in two ways" if warns else None)


def test_state_that_is_reached_through_borrowed_memory():
    def scenario():
        state = tensor.randn(4)
        alias = borrowed(state)
        step = graph.replay(lambda: (alias * 2, state.set_value(state + 1))[0] + 1)
        yield step(), step()

    same_both_ways(scenario, "reaches in two ways")


def test_an_argument_that_is_written_in_place_counts_as_changed():
    weight, x = layer.Parameter(tensor.ones(3)), tensor.ones(3)
    step = graph.replay(lambda x: x.set_value(2))
    for _ in range(2):
        y = (weight * x).sum()
        step(x)
        with pytest.raises(autograd.GradientError):
            y.backward()


def test_a_read_only_argument_is_not_written():
    step, array = graph.replay(lambda x: x.set_value(2)), np.zeros(3, "float32")
    step(tensor.zeros(3))
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        step(tensor.from_dlpack(array))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_while_recording_leaves_what_eager_mode_would(error):
    def scenario():
        total, failing = tensor.zeros(3), [True]

        @graph.replay
        def step(x):
            operator.iadd(total, x)
            if failing:
                raise error
            return total * 2

        with pytest.raises(error):
            step(tensor.randn(3))
        yield total + 0
        failing.clear()
        yield step(tensor.randn(3)), step(tensor.randn(3))

    same_both_ways(scenario)


def test_a_fault_before_a_host_read_leaves_no_garbage_in_the_gradients():
    net, _ = learner()
    with pytest.raises(ValueError, match="label 9"):
        graph.replay(lambda x, y: cost(net, x, y).item())(batch()[0], tensor.full(5, 9, "int64"))
    assert net.weight.grad is None


def test_another_thread_cannot_read_what_has_not_been_computed():
    def step(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(tensor.exp, x * 2).result()

    with pytest.raises(RuntimeError, match="another thread is recording"):
        graph.replay(step)(tensor.ones(3))


@pytest.mark.posix
def test_ctrl_c_stops_a_long_replay():
    progress = tensor.zeros((), "int64")

    @graph.replay
    def step(x):
        for _ in range(100):
            operator.iadd(x, 1), operator.iadd(progress, 1)

    def interrupt(*_):
        if 0 < progress.item() < 100:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # a second would end the whole run
            raise KeyboardInterrupt

    x = tensor.zeros(1 << 21)
    step(x)
    progress.set_value(0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        with pytest.raises(KeyboardInterrupt):
            step(x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    step(x.set_value(0))
    assert_same(x, np.full(1 << 21, 100, "float32"))
