"""A kernel that absorbs an addition, a ReLU or its gradient gives the bits of separate launches."""

import nn_reference as reference
import numpy as np
import pytest
from replaying import arrays, assert_same, operations

from cysinga import functional, graph, tensor
from cysinga._backends.cuda.kernels import finishing, matmul


def conv(**options):
    return lambda x, w, b: functional.conv2d(x, w, b, padding=1, **options)


def batch_norm(x, w, b):
    return functional.batch_norm(x, None, None, w, b, training=True)


# The kernel that has to absorb something, a layer that keeps its input's shape, and two shapes.
LAYERS = {
    "tiles": ("conv2d", conv(), (2, 8, 6, 6), (8, 8, 3, 3)),
    "odd tiles": ("conv2d_input_gradient", conv(), (2, 5, 6, 6), (5, 5, 3, 3)),
    "parts": ("conv2d", conv(), (1, 64, 3, 3), (64, 64, 3, 3)),
    "phases": ("conv2d_input_gradient", conv(stride=2), (2, 8, 3, 3), (8, 8, 1, 1)),
    "depthwise": ("conv2d", conv(groups=8), (2, 8, 6, 6), (8, 1, 3, 3)),
    "groups": ("conv2d_input_gradient", conv(groups=2), (2, 6, 6, 6), (6, 3, 3, 3)),
    "matmul": ("matmul", functional.linear, (9, 12), (12, 12)),
    "matmul in parts": ("matmul", functional.linear, (3, 160), (160, 160)),
    "matmul in many parts": ("matmul", functional.linear, (2, 160), (160, 160)),
    "dots": ("matmul", functional.linear, (1, 12), (12, 12)),
    "cublas": ("matmul", functional.linear, (10, 12), (12, 12)),
    "batch norm": ("batch_norm", batch_norm, (4, 8, 3, 3), (8,)),
    "max": (
        "max_pool2d_gradient",
        lambda x, *_: functional.max_pool2d(x, 3, 1, 1),
        (2, 8, 5, 5),
        1,
    ),
    "avg": (
        "avg_pool2d_gradient",
        lambda x, *_: functional.avg_pool2d(x, 3, 1, 1),
        (2, 7, 5, 5),
        1,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_residual_block(gpu, name, monkeypatch, fresh_plans):
    if name == "cublas":
        monkeypatch.setattr(matmul, "LARGE_PRODUCTS", 0)
    if name == "matmul in many parts":
        monkeypatch.setattr(finishing, "FEW_PARTS", 1)
    kernel, layer, x_shape, w_shape = LAYERS[name]
    random = np.random.default_rng(0)

    def draw(shape):
        return reference.laid_out(random.standard_normal(shape, "float32"), "channels-last", gpu)

    x, w, b = leaves = draw(x_shape), draw(w_shape), draw(x_shape[1])
    for leaf in leaves:
        leaf.requires_grad = True

    def step(dy):
        x.grad = w.grad = b.grad = None
        hidden = functional.relu(x)
        y = functional.relu(layer(hidden, w, b) + hidden)
        y.backward(dy)
        return y

    replayed = graph.replay(step)
    for _ in range(4):  # the later ones are captured
        dy = draw(x_shape)
        expected = arrays([step(dy), x.grad, w.grad])
        assert_same([replayed(dy), x.grad, w.grad], expected)
    names = operations(lambda: replayed(dy))
    assert any(name.startswith(f"{kernel} + add") for name in names), names


def test_relu_after_a_product_of_integers(gpu):
    a = tensor.from_numpy(np.int32([[1, -2], [3, 4]]), gpu)
    replayed = graph.replay(lambda a: functional.relu(a @ a))
    assert [replayed(a).tolist() for _ in range(3)] == [[[0, 0], [15, 10]]] * 3
