"""Running the same thing eagerly and in graph mode."""

import contextlib
import gc
import warnings

import numpy as np

import cysinga as cs
from cysinga import graph, tensor
from cysinga._graph.recording import Plan


@contextlib.contextmanager
def eagerly():
    graph.set_enabled(False)
    try:
        yield
    finally:
        graph.set_enabled(True)


def arrays(value):
    """A copy of a pytree, with arrays for its tensors."""
    if isinstance(value, dict):
        return {key: arrays(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [arrays(part) for part in value]
    return tensor.to_numpy(value) if isinstance(value, tensor.Tensor) else value


def assert_same(found, expected, path="result"):
    """The same bits, except that any NaN is as good as another."""
    found, expected = arrays(found), arrays(expected)
    assert type(found) is type(expected), path
    if isinstance(expected, dict | list):
        assert len(found) == len(expected), path
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, path, strict=True)
        if expected.dtype.kind == "f":
            assert not np.any((np.signbit(found) != np.signbit(expected)) & (found == 0)), path
    else:
        assert found == expected, path


def same_both_ways(scenario, warns=None):
    """Run `scenario`, a generator, in each mode. With `warns`, it must give that warning, once."""

    def run():
        cs.seed(0)
        return [arrays(value) for value in scenario()]

    with eagerly():
        expected = run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run()
    assert_same(found, expected)
    messages = [str(warning.message) for warning in caught]
    assert [warns in message for message in messages] == [True] if warns else not messages, messages


def operations(action):
    """The names of the kernels that `action` runs."""
    with cs.profile() as profile:
        action()
    return {row["name"] for row in profile.rows("operation")}


def plans_made_by(action):
    before = [x for x in gc.get_objects() if type(x) is Plan]
    action()
    return [x for x in gc.get_objects() if type(x) is Plan and x not in before]
