"""The engine: histories, writes in place, freeing, threads, and gradients that users define."""

import gc
import threading
import weakref

import numpy as np
import pytest
from operands import Draw
from reference import assert_matches

import cysinga as cs
from cysinga import autograd, device, tensor
from cysinga.autograd import Function, GradientError


def leaf(values, dtype=np.float64):
    return tensor.from_numpy(np.array(values, dtype), requires_grad=True)


def in_use():
    return device.get_default_device().memory_stats()["in_use"]


def test_gradients_accumulate_until_they_are_cleared():
    x = leaf([1, 2])
    for expected in ([2, 4], [4, 8]):
        (x * x).sum().backward()
        assert x.grad.tolist() == expected
    x.grad = None
    x.backward([5, 6])
    assert x.grad.tolist() == [5, 6]


def test_each_gradient_has_memory_of_its_own():
    a, b, dy = leaf([1, 2]), leaf([3, 4]), tensor.ones(2, tensor.float64)
    (a + b).backward(dy)
    a.grad *= 5
    (a + b).backward(dy)
    assert (a.grad.tolist(), b.grad.tolist(), dy.tolist()) == ([6, 6], [2, 2], [1, 1])


def test_a_gradient_may_be_passed_back_in():
    x = leaf([[1, 2], [3, 4]])
    x.grad = x.detach().clone()
    x.T.backward(x.grad)
    assert x.grad.tolist() == [[2, 5], [5, 8]]


def test_a_gradient_may_be_passed_back_in_for_several_leaves():
    a, b = leaf([1, 2]), leaf([3, 4])
    a.grad, b.grad = tensor.ones_like(a), tensor.ones_like(b)
    for own in (a, b):
        before = a.grad.clone(), b.grad.clone(), own.grad.clone()
        (a + b).backward(own.grad)
        assert a.grad.tolist() == (before[0] + before[2]).tolist()
        assert b.grad.tolist() == (before[1] + before[2]).tolist()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_gradient_has_the_dtype_and_layout_of_its_tensor(dtype):
    x = tensor.ones((3, 2), dtype).T
    x.requires_grad = True
    (x * tensor.full((4, 2, 3), 0.5, tensor.float64)).sum().backward()
    assert_matches(x.grad, np.full((2, 3), 2, dtype))
    assert x.grad.strides == x.strides


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (tensor.abs, [0], [0]),
        (tensor.relu, [0], [0]),
        (tensor.norm, [0, 0], [0, 0]),
        (lambda x: x.norm(3), [0, 0], [0, 0]),
        (lambda x: x.norm(0.5), [0, 4], [0, 1]),
        (tensor.std, [1, 1], [0, 0]),
        (tensor.max, [1, 3, 3], [0, 0.5, 0.5]),
        (lambda x: tensor.maximum(x, 1), [1], [0.5]),
        (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (tensor.prod, [2, 0, 3], [0, 6, 0]),
        (tensor.prod, [2, 0, 0], [0, 0, 0]),
        (tensor.prod, [2, np.inf], [np.inf, 2]),
        (tensor.prod, [2.0**-600, 2.0**-600], [2.0**-600, 2.0**-600]),
        (tensor.cumprod, [2, 0, 3], [1, 8, 0]),
        (lambda x: x**0, [0], [0]),
        (lambda x: 0**x, [2], [0]),
        (tensor.logsumexp, [-np.inf, 0], [0, 1]),
        (tensor.logsumexp, [1000, 1000], [0.5, 0.5]),
        (tensor.softplus, [-1000, 1000], [0, 1]),
        (lambda x: tensor.arctan2(x, 2.0**600), [2.0**600], [2.0**-601]),
        (lambda x: tensor.where(x > 0, x, np.inf), [-1, 1], [0, 1]),
    ],
)
def test_gradients_at_corners(function, values, expected):
    x = leaf(values)
    function(x).sum().backward()
    np.testing.assert_allclose(tensor.to_numpy(x.grad), expected, rtol=1e-15)


def test_backward_says_why_it_cannot_start():
    with pytest.raises(GradientError, match="no history"):
        tensor.ones(()).backward()
    with pytest.raises(GradientError, match="needs a gradient"):
        leaf([1, 2]).backward()
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        leaf([1, 2]).backward(tensor.ones(3))
    with pytest.raises(TypeError, match="only float"):
        tensor.arange(3).requires_grad = True
    with pytest.raises(ValueError, match="detach"):
        (leaf(1) * 2).requires_grad = False


def random_view(d, x):
    """Some view of a matrix, which is a matrix again."""
    ends = [sorted(d.random.choice(length + 1, 2, replace=False).tolist()) for length in x.shape]
    return d.pick(
        lambda: x.T,
        lambda: x.flip(d.int(0, 1)),
        lambda: x[slice(*ends[0]), slice(*ends[1])],
        lambda: x[::2],
        lambda: x[ends[0][0], None],
        lambda: x.diagonal()[:, None],
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.split([1], 1)[0],
        lambda: x[:1].broadcast_to((3, x.shape[1])),
        lambda: x,
    )()


def random_program(seed, *inputs):
    """Views, copies and writes, each among whatever has been made so far."""
    d = Draw(seed)
    made = [inputs[0] * 1, inputs[1].T.clone(), tensor.ones((4, 3), tensor.float64)]
    for _ in range(d.int(1, 14)):
        x, other = d.pick(*made), d.pick(*made, *inputs)
        rows, columns = map(min, x.shape, other.shape)
        action = d.pick("view", "view", "view", "compute", *["write"] * 4)
        if action == "view":
            made.append(random_view(d, x))
        elif action == "compute":
            made.append(x.clone().sin() + x)
        elif all(step or length == 1 for step, length in zip(x.strides, x.shape, strict=True)):
            part = x if x.shape == (rows, columns) else x[:rows, :columns]
            source = d.pick(other[:rows, :columns], other[0, :columns], 0.75)
            write = d.pick("set_value", "__iadd__", "__isub__", "__imul__", "index", "mask")
            if write == "index":
                part[d.random.integers(0, rows, rows)] = source
            elif write == "mask":
                part[d.random.random(part.shape) < 0.5] = other[0, 0]
            elif write == "__imul__":  # backward needs this factor, so it must stay as it is
                part *= source * 1
            else:
                getattr(part, write)(source)
    return [x * 1 for x in made]


@pytest.mark.filterwarnings("ignore:gradcheck")  # a program may overwrite all of its input
def test_views_with_writes_in_place_against_finite_differences():
    inputs = [leaf(Draw(seed).random.uniform(-1, 1, (4, 3))) for seed in range(2)]
    for seed in range(400):
        autograd.gradcheck(lambda *inputs, seed=seed: random_program(seed, *inputs), inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.__iadd__(1),
        lambda y: y.__setitem__(0, 1),
        lambda y: y.__setitem__([0], 1),
        lambda y: y[1:].set_value(0),
        lambda y: y.detach().__imul__(2),
        lambda y: y.gaussian(),
        lambda y: autograd.no_grad()(y.__iadd__)(1),
        lambda y: tensor.from_dlpack(y).set_value(1),
        lambda y: tensor.copy_data_to_from(y, tensor.ones(1), 1),
    ],
)
@pytest.mark.parametrize("use", [tensor.sin, tensor.var, tensor.max, lambda y: y @ y])
def test_changing_what_backward_needs_is_an_error(use, change):
    x = leaf([1, 2])
    y = x * 2
    z = use(y).sum()
    change(y)
    with pytest.raises(GradientError, match="changed in place"):
        z.backward()
    assert x.grad is None


def test_changing_a_saved_result_or_index_is_an_error():
    x, index = leaf([1, 2]), tensor.zeros(1, tensor.int64)
    y, picked = x.exp(), x[index]
    y += 1
    index += 1
    for result in (y, picked):
        with pytest.raises(GradientError, match="changed in place"):
            result.sum().backward()


def test_changing_what_backward_does_not_need_is_allowed():
    x = leaf([1, 2])
    y = x * 2
    z = (y + 1) * 3
    y.set_value(0)
    z.sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_a_leaf_changes_only_under_no_grad_or_by_a_fill():
    x = leaf([1, 2])
    for target in (x, x[:1]):
        with pytest.raises(GradientError, match="no_grad"):
            target += 1
    with pytest.raises(GradientError, match="no_grad"):
        x[[0]] = 1
    with autograd.no_grad():
        x -= 1
        x[0] = 5
    assert x.tolist() == [5, 1]
    x.uniform().backward([1, 1])
    assert x.grad.tolist() == [1, 1]


def test_a_view_follows_its_base_once_that_wants_gradients():
    base = tensor.ones(3, tensor.float64)
    view = base[1:]
    base.requires_grad = True
    (view.sum() + base.sum()).backward()
    assert base.grad.tolist() == [1, 2, 2]


def test_a_recorded_write_through_a_view_made_under_no_grad_is_refused():
    x = leaf([1, 2])
    y = x * 1
    with autograd.no_grad():
        view = y[:1]
    assert not view.requires_grad
    for target in (view, view[...]):
        with pytest.raises(GradientError, match="no_grad"):
            target *= 3
    with autograd.no_grad():
        view *= 1


def test_backward_frees_as_it_goes():
    class Probe(Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, dy):
            seen.append(in_use() - start)
            return dy

    gc.collect()
    x, seen, start = tensor.ones(2**16, requires_grad=True), [], in_use()
    y = Probe.apply(x)
    for _ in range(20):
        y = y.tanh()
    y = y.sum()
    assert in_use() - start >= 20 * 2**18
    y.backward()
    assert seen[0] < 2 * 2**18
    with pytest.raises(GradientError, match="retain_graph"):
        y.backward()


def test_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12


def test_histories_are_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        start, x = in_use(), leaf(np.ones((4, 3)))
        for seed in range(50):
            results = random_program(seed, x, x)
        y = x.exp()[0].softmax().cumsum()
        y[:1] *= y[1:2]
        watcher = weakref.ref(x)
        del x, y, results
        assert watcher() is None
        assert in_use() == start
    finally:
        gc.enable()


class Keeping(autograd.Function):
    @staticmethod
    def forward(context, x):
        context.x = x
        return x + 0

    @staticmethod
    def backward(context, dy):
        return dy


@pytest.mark.parametrize(
    "step", [lambda y: y * 1, lambda y: y[:], lambda y: y.__iadd__(0), Keeping.apply]
)
def test_long_chains_need_no_recursion(step):
    def work():
        x = leaf([1])
        y = x + 0
        for _ in range(100_000):
            y = step(y)
        found.append(autograd.grad(y, x, retain_graph=True)[0].item())
        del y

    found, previous = [], threading.stack_size(2**19)
    thread = threading.Thread(target=work)
    thread.start()
    threading.stack_size(previous)
    thread.join()
    assert found == [1]


def test_a_shared_value_is_walked_once():
    y = x = leaf(1)
    for _ in range(200):
        y = y + y
    y.backward()
    assert x.grad.item() == 2.0**200


def test_no_grad_belongs_to_one_thread_and_survives_errors():
    x, found = leaf(1), []
    with autograd.no_grad():
        thread = threading.Thread(target=lambda: found.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        found += [(x * 2).requires_grad, x[None].requires_grad, autograd.is_grad_enabled()]
    with pytest.raises(ZeroDivisionError), autograd.no_grad():
        _ = 1 / 0
    assert [*found, autograd.is_grad_enabled()] == [True, False, False, False, True]


def test_threads_add_to_one_gradient_without_losing_any():
    def work():
        for _ in range(50):
            (x * 1).sum().backward()

    x = tensor.ones(200_000, requires_grad=True)
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (x.grad == 200).all()


def test_grad_of_leaves_and_of_intermediate_values():
    a, b, unused = leaf(2), leaf(3), leaf(4)
    middle = a * b
    y = middle * middle
    found = autograd.grad([y, middle], [a, middle, y], [None, leaf(10)], retain_graph=True)
    assert [x.item() for x in found] == [66, 22, 1]
    assert a.grad is None
    assert autograd.grad(y, unused, allow_unused=True) == (None,)
    with pytest.raises(GradientError, match="input 1"):
        autograd.grad(y, [a, unused])
    with pytest.raises(GradientError, match="requires_grad"):
        autograd.grad(y, tensor.ones(1))
    with pytest.raises(TypeError, match="inputs"):
        autograd.grad(y, None)


def test_grad_gives_each_input_its_own_memory():
    x = leaf([1, 2])
    first, second = autograd.grad((x * 2).sum(), [x, x])
    first += 1
    assert second.tolist() == [2, 2]


def define(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


def test_a_function_with_several_results():
    def forward(context, x, factor):
        context.save_for_backward(x)
        context.factor = factor
        return x * x, x.argmax(), "text", x * factor

    def backward(context, d_square, _index, _text, d_scaled):
        assert context.needs_input_grad == (True, False)
        return d_square * 2 * context.saved_tensors[0] + d_scaled * context.factor, None

    x, function = leaf([1, 2]), define(forward, backward)
    _, index, text, scaled = function(x, 3)
    assert (index.requires_grad, text) == (False, "text")
    scaled.sum().backward()
    assert x.grad.tolist() == [3, 3]
    autograd.gradcheck(lambda x: function(x, 3)[::3], x)


def test_a_function_that_returns_its_input_leaves_the_input_alone():
    x = leaf([1, 2])
    y = define(lambda _, x: x, lambda _, dy: -dy)(x)
    y *= 2
    y.sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [-2, -2])


def test_backward_may_call_backward():
    def backward(context, dy):
        return dy * autograd.grad(inner, weight)[0]

    x, weight = leaf(1), leaf(3)
    inner = weight * weight
    define(lambda _, x: x * 6, backward)(x).backward()
    assert x.grad.item() == 6


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (lambda _, x: [x], None, TypeError, "forward must return"),
        (lambda _, x: x.set_value(0), None, GradientError, "changed an input"),
        (lambda _, x: x, lambda _, dy: (dy, dy), GradientError, "2 gradients for 1"),
        (lambda _, x: x, lambda _, dy: (), GradientError, "0 gradients for 1"),
        (lambda _, x: x, lambda _, dy: dy[:2], GradientError, r"shape \(2,\)"),
        (lambda _, x: x, lambda _, dy: np.ones(3), TypeError, "not ndarray"),
    ],
)
def test_misuse_of_function(forward, backward, error, message):
    with pytest.raises(error, match=f"Custom.*{message}"):
        define(forward, backward)(leaf([1, 2, 3]) * 1).backward([1, 1, 1])
    assert autograd.is_grad_enabled()


def test_a_function_cannot_spoil_a_gradient_that_others_share():
    a, b, dy = leaf([1, 2]), leaf([1, 2]), tensor.ones(2, tensor.float64)
    y = define(lambda _, x: x * 2, lambda _, dy: dy.__imul__(2))(a) + b
    with pytest.raises(GradientError, match=r"Custom.*in place"):
        y.backward(dy)


def test_tensors_hidden_in_a_list_are_refused():
    with pytest.raises(TypeError, match=r"Custom.*list"):
        define(lambda _, xs: xs[0] * 2, None)([leaf(1)])


@pytest.mark.parametrize(
    "rule",
    [
        lambda x, dy: dy * x * 2.001,
        lambda x, dy: x * 2,
        lambda x, dy: dy.T * x * 2,
        lambda x, dy: dy * x * 2 * (tensor.arange(x.size).reshape(x.shape) != 7),
        lambda x, dy: dy * np.nan,
        lambda x, dy: dy * np.inf,
        lambda x, dy: None,
    ],
)
def test_gradcheck_finds_rules_that_are_slightly_wrong(rule):
    def square_with(rule):
        return define(lambda _, x: x * x, lambda _, dy: rule(x.detach(), dy))

    x = leaf(Draw(0).random.uniform(1, 2, (30, 30)))
    assert autograd.gradcheck(square_with(lambda x, dy: dy * x * 2), x)
    with pytest.raises(GradientError, match="gradcheck"):
        autograd.gradcheck(square_with(rule), x)


def test_gradcheck_refuses_what_it_cannot_check():
    with pytest.raises(TypeError, match="float64"):
        autograd.gradcheck(tensor.sin, leaf(1, np.float32))
    with pytest.raises(ValueError, match="no input"):
        autograd.gradcheck(tensor.sin, tensor.ones(1))
    with pytest.raises(GradientError, match="gradcheck"):
        autograd.gradcheck(lambda x: x.detach() * 2, leaf(1))
    with pytest.raises(ValueError, match="no float"):
        autograd.gradcheck(lambda x: x > 0, leaf(1))


def test_the_gradients_of_slices_are_added_in_place_and_spare_what_others_hold():
    x = tensor.from_numpy(np.arange(12.0).reshape(3, 4), requires_grad=True)
    y, held = x * 1, tensor.ones((3, 4), tensor.float64)
    parts = y[:, 1:].sum() + 2 * y[1].sum() + 4 * y.diagonal().sum() + 8 * x[0, ::2].sum()
    (found,) = autograd.grad([parts + 16 * x[2, 3], y], [x], [tensor.ones((), "float64"), held])
    assert found.tolist() == [[13, 2, 10, 2], [3, 8, 4, 4], [1, 2, 6, 18]]
    assert held.tolist() == [[1] * 4] * 3
    pieces = (x * 1).split(4, 1)
    with cs.profile() as profile:
        autograd.grad(tensor.concatenate(pieces, 1), [x], held)
    calls = {row["name"]: row["calls"] for row in profile.rows("operation")}
    assert (calls["copy"], calls["add"]) == (2, 3)


def test_gradcheck_moves_an_input_that_the_function_holds():
    weight = tensor.randn(4, tensor.float64, requires_grad=True)
    before = weight.tolist()
    assert autograd.gradcheck(lambda _: weight.exp(), weight)
    with pytest.raises(autograd.GradientError, match="backward gives"):
        autograd.gradcheck(lambda _: weight * weight.detach(), weight)
    with pytest.warns(UserWarning, match="none is checked"):
        autograd.gradcheck(lambda _: weight * 2, tensor.ones(1, tensor.float64, requires_grad=True))
    assert (weight.tolist(), weight.grad) == (before, None)
    doubled = weight * 2
    assert autograd.gradcheck(lambda a, _: a * doubled, [leaf(4), weight])
    assert autograd.gradcheck(lambda a, _: a * weight, [weight, weight])
