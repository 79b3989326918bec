"""Whatever Python state a step reads, a replay follows its changes or runs eagerly and says why."""

import array
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import os
import pickle
import sys
import threading
import types
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import assert_same, eagerly

import cysinga as cs
from cysinga import autograd, graph, layer, tensor


class ByItem:
    def __init__(self):
        self.table = {}

    def __getitem__(self, key):
        return self.table[key]


class Computed:
    def __call__(self):
        return getattr(self, "niag"[::-1])


class Slotted:
    __slots__ = ("inner",)

    @property
    def doubled(self):
        return self.inner


class WithAttributes(dict):
    pass


class Number(float):
    pass


@dataclasses.dataclass
class Fields:
    gain: object = None
    lock: object = dataclasses.field(default_factory=threading.Lock, compare=False)


def by_item(make):
    held = make()
    return lambda: held["k"], lambda value: held.__setitem__("k", value)


def by_attribute(held):
    return lambda: held.gain, lambda value: setattr(held, "gain", value)


def special_method():
    held = ByItem()
    return lambda: held["k"], functools.partial(held.table.__setitem__, "k")


def computed_name():
    held = Computed()
    return held, functools.partial(setattr, held, "gain")


def slot():
    held = Slotted()
    return lambda: held.doubled, functools.partial(setattr, held, "inner")


def order():
    held = collections.OrderedDict({0: None, 1: None})
    box = [None, None]

    def put(value):
        held.move_to_end(next(iter(held)))
        box[next(iter(held))] = value

    return lambda: box[next(iter(held))], put


def default():
    def get(value=None):
        return value

    return get, lambda value: setattr(get, "__defaults__", (value,))


def constructor():
    box = []

    class Made:
        def __init__(self):
            self.value = box[-1]

    return lambda: Made().value, box.append


def subclass_attribute():
    class Base:
        gain = None

    class Derived(Base):
        pass

    held = Derived()
    return lambda: held.gain, functools.partial(setattr, Derived, "gain")


def inner_import():
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")

    def get():
        from settings_of_a_test import gain

        return gain

    return get, functools.partial(setattr, module, "gain")


def indexed(held):
    return lambda: held[0], functools.partial(held.__setitem__, 0)


def proxy():
    held = types.MappingProxyType(behind := {})
    return lambda: held["k"], functools.partial(behind.__setitem__, "k")


def context_variable():
    held = contextvars.ContextVar("gain")
    return held.get, held.set


def cached():
    get = functools.lru_cache(lambda: [])
    return lambda: get()[-1], lambda value: get().append(value)


# Each gives a getter and a setter of any value.
WATCHED = {
    "UserDict": lambda: by_item(collections.UserDict),
    "ChainMap": lambda: by_item(collections.ChainMap),
    "defaultdict": lambda: by_item(lambda: collections.defaultdict(list)),
    "dict subclass": lambda: by_attribute(WithAttributes()),
    "float subclass": lambda: by_attribute(Number(2)),
    "function": lambda: by_attribute(lambda: None),
    "namespace": lambda: by_attribute(types.SimpleNamespace()),
    "dataclass": lambda: by_attribute(Fields()),
    "layer": lambda: by_attribute(layer.ReLU()),
    "array of objects": lambda: indexed(np.empty(1, object)),
    **{f.__name__: f for f in (special_method, computed_name, slot, order, default, constructor)},
    "subclass": subclass_attribute,
}
UNWATCHABLE = {
    "an array": lambda: indexed(array.array("q", [0])),
    "a bytearray": lambda: indexed(bytearray(1)),
    "a mappingproxy": proxy,
    "a _local": lambda: by_attribute(threading.local()),
    "a ContextVar": context_variable,
    "a _lru_cache_wrapper": cached,
    "a list of 5,000 elements": lambda: indexed([0] * 5000),
    "an ndarray of 5,000 elements": lambda: indexed(np.zeros(5000, int)),
}


def follow(get, put, values):
    """Check a step as the state takes each value. Returns its latest replays, and the warnings."""
    step = graph.replay(lambda x: x * int(get()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in values:
            if value is not None:
                put(value)
                expected = value
            assert step(tensor.ones(2)).tolist() == [expected] * 2
    return step._replayer.hits, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("make", [*WATCHED.values(), inner_import], ids=[*WATCHED, "import"])
def test_state_is_watched_and_the_step_is_still_replayed(make):
    assert follow(*make(), [1, None, 2, None, 3, None, None]) == (2, [])


@pytest.mark.parametrize("name", UNWATCHABLE)
def test_what_cannot_be_watched_is_named_in_a_graph_break(name):
    _, (message,) = follow(*UNWATCHABLE[name](), [1, None, 2, None, 3])
    assert f"runs eagerly, because it uses {name}" in message


@settings(max_examples=150)
@given(
    st.sampled_from([*WATCHED.values(), *UNWATCHABLE.values()]),
    st.lists(st.sampled_from(list(WATCHED.values())), max_size=2),
    st.lists(st.none() | st.integers(1, 4), max_size=8),
)
def test_state_is_followed_however_it_is_nested(innermost, around, values):
    get, put = innermost()
    for make in around:
        outer, hold = make()
        hold(functools.partial(get).__call__)  # which a class does not bind
        get = functools.partial(lambda outer: outer()(), outer)
    follow(get, put, [1, *values])


def test_the_environment_and_an_iterator(monkeypatch):
    put = functools.partial(monkeypatch.setenv, "GAIN")
    assert follow(lambda: os.environ["GAIN"], lambda n: put(str(n)), [1, None, 2, None])[1] == []
    numbers = itertools.count(1)
    step = graph.replay(lambda x: x * next(numbers))
    with pytest.warns(graph.EagerWarning, match="uses a count"):
        assert [step(tensor.ones(1)).item() for _ in range(3)] == [1, 2, 3]


class Mode(enum.Enum):
    PLAIN = 1


class Net(cs.Model):
    use_graph = True

    def __init__(self):
        super().__init__()
        self.dense, self.mode = layer.Linear(2, 1, bias=False), Mode.PLAIN
        self.quick = graph.replay(self.forward)

    def forward(self, x):
        return self.dense(x) * self.mode.value

    @graph.replay
    def twice(self, x):
        return self.forward(x) * 2


@pytest.mark.filterwarnings("error")
def test_what_a_model_holds_and_does_not_use_is_no_obstacle():
    net = Net()
    net.lock, net.rows = threading.Lock(), np.zeros(10_000)
    for _ in range(3):
        net.predict(np.ones((1, 2), np.float32))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_replays_its_own_weights(duplicate):
    net, x = Net(), tensor.ones((1, 2))
    with autograd.no_grad():
        net.dense.weight[...] = 1
        net.quick(x), net.twice(x)
        twin = duplicate(net)
        twin.dense.weight[...] = 3
        assert [f(x).item() for n in (net, twin) for f in (n.quick, n.twice)] == [2, 4, 6, 12]
    assert duplicate(Net.twice) is Net.twice


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["is", "add", "write", "gradient", "known", "read"]), max_size=4),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=6),
)
def test_arguments_that_alias(actions, calls):
    def run():
        weight, whole = tensor.ones(2, requires_grad=True), tensor.arange(1.0, 5.0)
        known = tensor.arange(2.0)
        choices = whole[:2], whole[1:3], whole[2:], tensor.full(2, 7.0), known

        def step(a, b):
            weight.grad, cost = None, (a * weight).sum()
            for action in actions:
                if action == "is":
                    cost = cost * (2 if a is b else 3)
                elif action == "known":
                    cost = cost * (5 if b is known else 1)
                elif action == "add":
                    cost = cost + (b * weight).sum()
                elif action == "write":
                    b += 1
                elif action == "read":
                    cost = cost * (1 + a[0].item())
                else:
                    a.requires_grad = True
                    (slope,) = autograd.grad((a * b).sum(), a)
                    a.requires_grad = False
                    cost = cost * slope.sum()
            cost.backward()
            return weight.grad

        replayed, results = graph.replay(step), []
        for pair in calls:
            try:
                results.append(replayed(*(choices[n] for n in pair)).tolist())
            except autograd.GradientError:
                results.append("refused")
        return results

    with eagerly():
        expected = run()
    with warnings.catch_warnings(action="ignore"):
        assert_same(run(), expected)
