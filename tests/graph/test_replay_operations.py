"""Each operation, and random programs of them: recorded on some values, replayed on others."""

import operator
import random

import numpy as np
import pytest
from cases import CASES
from operands import as_tensors, leaves
from replaying import arrays, assert_same, same_both_ways

import cysinga as cs
from cysinga import autograd, functional, graph, layer, tensor
from cysinga.tensor import Tensor


def flipped(arguments):
    """Tensors of the same layouts, with the same values in other places."""
    tensors = as_tensors(arguments)
    for x in leaves(tensors, Tensor):
        shape = [n if step else min(n, 1) for n, step in zip(x.shape, x._strides, strict=True)]
        distinct = x._view(shape, x._strides)
        distinct[...] = np.roll(tensor.to_numpy(distinct).ravel(), 1).reshape(shape)
    return tensors


def substituted(value, function):
    if isinstance(value, list | tuple):
        return type(value)(substituted(part, function) for part in value)
    return function(value) if isinstance(value, Tensor) else value


def with_gradients(function, in_place=False):
    def tracked(x):
        x = x.detach()
        x.requires_grad = x.dtype.kind == "f"
        return x

    def step(*arguments):
        sources = substituted(arguments, tracked)
        result = function(*(substituted(sources, Tensor.clone) if in_place else sources))
        for y in leaves(result, Tensor):
            if y.requires_grad:
                y.backward(tensor.randn(y.shape, y.dtype), retain_graph=True)
        return substituted(result, Tensor.detach), [x.grad for x in leaves(sources, Tensor)]

    return step


class Counter:
    _unwatched = ("count",)  # or a recording would see it change

    def __init__(self):
        self.count = 0


def check(function, arguments, warns=None):
    """Returns how often the function's Python ran in graph mode."""
    calls = Counter()

    def counted(*tensors):
        calls.count += 1
        return function(*tensors)

    def scenario():
        step = graph.replay(counted)
        for tensors in (flipped(arguments), as_tensors(arguments), flipped(arguments)):
            yield step(*tensors), tensors

    same_both_ways(scenario, warns)
    return calls.count - 3


def falls_back(function, arguments):
    try:
        graph.replay(function)(*as_tensors(arguments))
    except graph.EagerWarning as warning:
        return str(warning).partition("because")[2]
    return None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_replays_as_it_runs(case):
    for call in case.examples(3):

        def forward(*tensors, options=call.options):
            return case.function(*tensors, **options)

        steps = [forward] + [with_gradients(forward, case.in_place)] * case.gradient
        for step in steps:
            reason = falls_back(step, call.arguments)
            assert bool(reason) == (case.reads_values or case.name == "reset_like"), (reason, call)
            assert check(step, call.arguments, reason) == (3 if reason else 1), call


IMAGES, VECTOR = (3, 6, 7, 8), (6,)
SIGNALS, VOLUMES = (2, 6, 9), (2, 6, 4, 5, 3)
# Those that take more than one batch of images.
FUNCTIONS = {
    "avg_pool2d": (lambda x: functional.avg_pool2d(x, 3, 2, 1, True), IMAGES),
    "batch_norm": (
        lambda x, *p: functional.batch_norm(x, None, None, *p, True),
        IMAGES,
        *[VECTOR] * 2,
    ),
    "conv2d": (lambda *x: functional.conv2d(*x, 2, 1, 2, 2), IMAGES, (6, 3, 3, 3), VECTOR),
    "dropout": (lambda x: functional.dropout(x, 0.3), IMAGES),
    "layer_norm": (lambda x, *p: functional.layer_norm(x, 6, *p), (4, 5, 6), VECTOR, VECTOR),
    "rms_norm": (lambda x, weight: functional.rms_norm(x, 6, weight), (4, 5, 6), VECTOR),
    "scaled_dot_product_attention": (
        lambda *x: functional.scaled_dot_product_attention(*x, None, 0.2, True),
        *[(2, 5, 4)] * 3,
    ),
    "linear": (functional.linear, IMAGES, (6, 8), VECTOR),
    "log_softmax": (lambda x: functional.log_softmax(x, 1), IMAGES),
    "lrn": (lambda x: functional.lrn(x, 3, 0.1, 0.75), IMAGES),
    "max_pool2d": (lambda x: functional.max_pool2d(x, 3, 2, 1), IMAGES),
    "softmax_cross_entropy": (
        lambda x, t: (
            functional.softmax_cross_entropy(x, functional.softmax(t))
            + functional.softmax_cross_entropy(x, tensor.argmax(t, 1))
        ),
        (5, 4),
        (5, 4),
    ),
    "adaptive_avg_pool1d": (lambda x: functional.adaptive_avg_pool1d(x, 4), SIGNALS),
    "adaptive_avg_pool2d": (lambda x: functional.adaptive_avg_pool2d(x, (3, 5)), IMAGES),
    "adaptive_max_pool1d": (lambda x: functional.adaptive_max_pool1d(x, 4), SIGNALS),
    "adaptive_max_pool2d": (lambda x: functional.adaptive_max_pool2d(x, (3, 5)), IMAGES),
    "avg_pool1d": (lambda x: functional.avg_pool1d(x, 3, 2, 1), SIGNALS),
    "max_pool1d": (lambda x: functional.max_pool1d(x, 3, 2, 1), SIGNALS),
    "conv1d": (lambda *x: functional.conv1d(*x, 2, 1), SIGNALS, (6, 6, 3), VECTOR),
    "conv_transpose1d": (lambda *x: functional.conv_transpose1d(*x, 2), SIGNALS, (6, 6, 3), VECTOR),
    "conv_transpose2d": (
        lambda *x: functional.conv_transpose2d(*x, 2, 1, 1, 2),
        IMAGES,
        (6, 3, 3, 3),
        VECTOR,
    ),
    "dropout1d": (functional.dropout1d, SIGNALS),
    "embedding": (
        lambda x, table: functional.embedding(tensor.argmax(x, 1), table, 0),
        SIGNALS,
        (6, 4),
    ),
    "group_norm": (lambda x, *p: functional.group_norm(x, 2, *p), IMAGES, VECTOR, VECTOR),
    "instance_norm": (
        lambda x, w, b: functional.instance_norm(x, weight=w, bias=b),
        IMAGES,
        VECTOR,
        VECTOR,
    ),
    "interpolate": (lambda x: functional.interpolate(x, (11, 5), mode="bilinear"), IMAGES),
    "one_hot": (lambda x: functional.one_hot(tensor.argmax(x, 1), 6) * x, (4, 6)),
    "prelu": (functional.prelu, IMAGES, VECTOR),
    "binary_cross_entropy_with_logits": (
        lambda x, t: functional.binary_cross_entropy_with_logits(x, functional.sigmoid(t)),
        SIGNALS,
        SIGNALS,
    ),
    **{
        n: (getattr(functional, n), SIGNALS, SIGNALS)
        for n in ("huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss", "cosine_similarity")
    },
    **{
        n: (lambda x, n=n: getattr(functional, n)(x, 2), VOLUMES)
        for n in ("adaptive_avg_pool3d", "adaptive_max_pool3d", "avg_pool3d", "max_pool3d")
    },
    **{
        n: (getattr(functional, n), VOLUMES, (6, 6, 2, 3, 2), VECTOR)
        for n in ("conv3d", "conv_transpose3d")
    },
    "affine_grid": (lambda theta: functional.affine_grid(theta, (2, 1, 4, 5)), (2, 2, 3)),
    "binary_cross_entropy": (
        lambda x, t: functional.binary_cross_entropy(x.sigmoid(), t.sigmoid()),
        SIGNALS,
        SIGNALS,
    ),
    "ctc_loss": (
        lambda x, t: functional.ctc_loss(
            x.log_softmax(), t.argmax(2) + 1, 7 - t[:, 0].argmax(1) // 2, t[:, 1].argmax(1)
        ),
        (7, 2, 5),
        (2, 3, 4),
    ),
    "dropout3d": (functional.dropout3d, VOLUMES),
    "fold": (lambda x: functional.fold(x, (4, 5), (2, 3)), SIGNALS),
    "grid_sample": (functional.grid_sample, IMAGES, (3, 4, 5, 2)),
    "kl_div": (lambda x, t: functional.kl_div(x, t.softmax()), SIGNALS, SIGNALS),
    "nll_loss": (lambda x, t: functional.nll_loss(x, t.argmax(1)), (5, 4), (5, 4)),
    "pixel_shuffle": (lambda x: functional.pixel_shuffle(x, 2), (2, 8, 3, 4)),
    "pixel_unshuffle": (lambda x: functional.pixel_unshuffle(x, 2), (2, 3, 6, 4)),
    "unfold": (lambda x: functional.unfold(x, 3, 1, 1, 2), IMAGES),
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", functional.__all__)
def test_a_function_replays_as_it_runs(name, dtype):
    function, *shapes = FUNCTIONS.get(name, (getattr(functional, name), IMAGES))
    rng = np.random.default_rng(0)
    arguments = tuple(rng.standard_normal(shape).astype(dtype) for shape in shapes)
    assert check(function, arguments) == check(with_gradients(function), arguments) == 1


UNARY = [
    functional.relu, functional.relu, tensor.tanh, tensor.sin, functional.sigmoid, operator.neg,
    Tensor.clone, Tensor.detach, Tensor.contiguous, functional.softmax, functional.dropout,
    lambda x: x * 0.5, lambda x: x + 1, lambda x: abs(x) ** 0.3, lambda x: x.T, lambda x: x[::-1],
    lambda x: x[:, ::-1], lambda x: tensor.broadcast_to(x[1], x.shape), tensor.ones_like,
    lambda x: x - x.mean(0), lambda x: x.as_type("float16").as_type(x.dtype),
    lambda x: x.as_type("float64"), lambda x: tensor.reshape(tensor.reshape(x, -1), x.shape),
    lambda x: x[tensor.argmax(x, 1)],
]  # fmt: skip
BINARY = [
    operator.add, operator.add, operator.sub, operator.mul, tensor.maximum, operator.matmul,
    lambda a, b: functional.relu(a @ b + b), lambda a, b: a * b[0], lambda a, b: a + b[:, :1],
    lambda a, b: tensor.where(a > b, a, b * 2), lambda a, b: tensor.concatenate([a[:2], b[2:]]),
]  # fmt: skip
WRITES = [
    operator.iadd, operator.iadd, operator.isub, operator.imul, lambda a, b: a.set_value(b),
    lambda a, b: a.set_value(2), lambda a, b: operator.setitem(a, 1, b[0]),
    lambda a, b: operator.iadd(a[1:], b[:-1]), lambda a, b: operator.iadd(a.T, b),
    lambda a, b: operator.setitem(a, tensor.argmax(b[:1], 1), b[:1]),
]  # fmt: skip


def random_program(seed, weights, state):
    """It avoids the writes that autograd refuses, by making none to what has been used before."""

    def program(*arguments):
        choose = random.Random(seed)
        learning = seed % 2 and autograd.is_grad_enabled()
        values = [*arguments, *state, *weights]

        def pick():
            return values[-1 - min(int(choose.expovariate(0.4)), len(values) - 1)]

        for _ in range(choose.randint(3, 25)):
            kind = choose.random()
            if kind < 0.4:
                values.append(choose.choice(UNARY)(pick()))
            elif kind < 0.75:
                values.append(choose.choice(BINARY)(pick(), pick()))
            else:
                target = pick() * 1 if learning else pick()
                if 0 not in target.strides:
                    choose.choice(WRITES)(target, pick())
                    values.append(target)
        results = [values[-1], choose.choice(values)]
        if learning:
            (values[-1] * weights[0] + values[-2]).sum().backward()
            with autograd.no_grad():
                state[0][...] = values[-3]
        return [result.detach() for result in results]

    return program


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_programs_replay_as_they_run(first):
    for seed in range(first, first + 50):

        def scenario(seed=seed):
            shape = (5, 5) if seed % 3 else (37, 37)
            weights = [layer.Parameter(tensor.randn(shape)) for _ in range(2)]
            state = [tensor.randn(shape) for _ in range(2)]
            step = graph.replay(random_program(seed, weights, state))
            if seed % 2 == 0:
                step = autograd.no_grad()(step)
            for call in range(5):
                arguments = tensor.randn(shape), tensor.randn(shape).T
                yield step(*arguments), arguments, state, weights, [w.grad for w in weights]
                if call == 2:
                    weights[1].gaussian()
                    state[1].gaussian()

        try:
            same_both_ways(scenario)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def test_a_long_chain_over_many_tiles_and_threads(variant):
    def chain(a, b):
        for _ in range(8):
            a = tensor.sin(a * b + 0.1) - abs(b) ** a
        return a

    cs.set_num_threads(2)
    a, b = tensor.randn((263, 517)), tensor.randn(517)
    a[5, 7], b[3] = 1e9, 0  # which the quick forms of sin and power do not take
    assert_same(graph.replay(chain)(a, b), arrays(chain(a, b)))
