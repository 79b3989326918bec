"""Gradients of gradients, and the functions that are built on them."""

import gc
import weakref

import numpy as np
import pytest
from derivatives import check_second_derivatives, differentiated
from network_calls import CALLS
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import autograd, tensor
from cysinga import functional as F
from cysinga.autograd import GradientError

NOT_SMOOTH = {"accuracy", "interpolate integers", "softmax of large scores", "batch_norm inference"}
SMOOTH = [call for call in CALLS if call.name not in NOT_SMOOTH]
each_call = pytest.mark.parametrize("call", SMOOTH, ids=lambda call: call.name)


def leaf(*shape):
    return tensor.randn(shape, tensor.float64, requires_grad=True)


def without_ties(call, dtype="float64"):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in call.shapes]
    return [tensor.from_numpy(x, requires_grad=True) for x in arrays]


@each_call
def test_second_and_third_derivatives(call):
    check_second_derivatives(call.function, without_ties(call))
    check_second_derivatives(differentiated(call.function), without_ties(call))


@each_call
def test_float32_and_replay(call):
    def second(*inputs):
        return differentiated(differentiated(call.function))(*inputs, create_graph=False)

    inputs, step = [x.detach() for x in without_ties(call)], cs.graph.replay(second)
    expected = second(*inputs)
    for _ in range(2):
        for replayed, eager in zip(step(*inputs), expected, strict=True):
            assert_allclose(replayed.detach(), eager.detach(), 1e-10, 1e-12)
    if "dropout" not in call.name:  # whose noise goes by the dtype
        for single, double in zip(second(*without_ties(call, "float32")), expected, strict=True):
            double = tensor.to_numpy(double)
            assert_allclose(single.detach(), double, 0, 1e-3 * abs(double).max(initial=1e-2))


def test_any_order():
    y = x = tensor.from_numpy(0.5, requires_grad=True)
    y = (2 * x).sin()
    for _ in range(6):
        (y,) = autograd.grad(y, x, create_graph=True)
    assert y.item() == pytest.approx(-64 * np.sin(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.layer_norm(x, 3, x[0], x[1]),
        lambda x: F.batch_norm(x, x[0].detach().clone(), x[1].detach().exp(), x[2]),
        lambda x: F.linear(x, x, x[0]),
    ],
)
def test_one_tensor_as_several_inputs(function):
    x = leaf(3, 3)
    gradients = differentiated(function)
    assert_allclose(gradients(x)[0].detach(), gradients(x, create_graph=False)[0])


def test_writes_through_views():
    def function(x, w):
        y = x * w
        column = y[:, 1]
        y[0] *= w[1].exp()
        y.T[2][::2] = x[0, :2] ** 2
        return y, column * column

    check_second_derivatives(function, [leaf(3, 3), leaf(3, 3)])
    check_second_derivatives(differentiated(function), [leaf(3, 3), leaf(3, 3)])


@pytest.mark.parametrize("function", [F.elu, F.selu, F.softplus, F.silu, F.mish, F.gelu])
def test_a_branch_that_is_not_taken_may_overflow(function):
    x = tensor.from_numpy(np.float32([-200, 80 if function is F.mish else 200]), requires_grad=True)
    (slope,) = autograd.grad(function(x).sum(), x, create_graph=True)
    assert_allclose(autograd.grad(slope.sum(), x)[0], 0, atol=1e-30)


def test_backward_leaves_a_history_in_grad():
    x = tensor.from_numpy([1.0, 2.0], requires_grad=True)
    for _ in range(2):
        (x**3).sum().backward(create_graph=True)
    slope, x.grad = x.grad, None
    slope.sum().backward(retain_graph=True)
    assert (slope.tolist(), x.grad.tolist()) == ([6, 24], [12, 24])
    (x**3).sum().backward(create_graph=True)
    kept = x.grad
    x.sum().backward()
    assert (kept.tolist(), x.grad.tolist(), x.grad.requires_grad) == ([15, 36], [16, 37], False)


def test_a_history_in_grad_is_collected():
    x = leaf(2)
    x.exp().sum().backward(create_graph=True)
    reference, x = weakref.ref(x), None
    gc.collect()
    assert reference() is None


def test_a_replayed_step_does_not_drop_the_history_that_it_returns():
    w = leaf(2)
    step = cs.graph.replay(lambda: autograd.grad((w**3).sum(), w, create_graph=True)[0])
    with pytest.warns(cs.graph.EagerWarning, match="backward has yet to be called"):
        step()
    assert_allclose(autograd.grad(step().sum(), w)[0], 6 * w.detach())


@pytest.mark.filterwarnings("error::cysinga.graph.EagerWarning")
def test_a_leaf_that_the_step_detaches_from_older_memory_is_replayed():
    dense, points = cs.layer.Linear(2, 1), tensor.randn((5, 2))

    @cs.graph.replay
    def step():
        x = points.detach()
        x.requires_grad = True
        dense.zero_grad()
        autograd.grad(dense(x).sum() + (x**2).sum(), x, create_graph=True)[0].sum().backward()
        return x.grad

    assert [step().tolist() for _ in range(30)] == [[[2, 2]] * 5] * 30
    assert (dense.weight.grad.tolist(), points.grad) == ([[5, 5]], None)


def swish(saves, opts_in=True):
    class Swish(autograd.Function):
        backward_is_ops = opts_in

        @staticmethod
        def forward(context, x):
            gate = x.sigmoid()
            context.save_for_backward(x, gate)
            return (x * gate, gate) if saves == "a result" else x * gate

        @staticmethod
        def backward(context, dy, dgate=0):
            x, gate = context.saved_tensors
            return dy * gate + (dy * x + dgate) * gate * (1 - gate)

    return Swish.apply


def test_a_function_opts_in():
    x = leaf(4)
    check_second_derivatives(swish("a result"), [x])
    with pytest.raises(GradientError, match=r"Swish: .* backward_is_ops"):
        autograd.grad(swish("a result", False)(x)[0].sum(), x, create_graph=True)
    with pytest.raises(GradientError, match="neither an input nor a result"):
        autograd.grad(swish("a by-product")(x).sum(), x, create_graph=True)


def test_an_input_of_a_fused_op_that_has_changed():
    x, bias = leaf(2, 3), tensor.zeros(3, tensor.float64)
    y = F.layer_norm(x, 3, None, bias).square().sum()
    bias += 1
    with pytest.raises(GradientError, match="changed in place"):
        autograd.grad(y, x, create_graph=True)
    assert autograd.grad(y, x)[0].shape == (2, 3)


def test_grad_skips_what_was_not_asked_for():
    class Product(autograd.Function):
        forward = staticmethod(lambda context, a, b: a * b)
        backward = staticmethod(
            lambda context, dy: seen.append(context.needs_input_grad) or (dy, dy)
        )

    x, seen = leaf(), []
    autograd.grad(Product.apply(x, leaf() * 2), x)
    assert seen == [(True, False)]


def several(a, b):
    return (a @ b).tanh(), a.sum(0) ** 2, b.detach()[0] * 2


def energy(a, b):
    return ((a @ b).tanh() * a[0, 0]).sum()


@pytest.mark.parametrize(
    ("name", "function", "vectors"),
    [
        ("jacobian", several, ()),
        ("hessian", energy, ()),
        ("vjp", several, [(2, 4), (3,), (4,)]),
        ("jvp", several, [(2, 3), (3, 4)]),
        ("vjp", energy, ()),
    ],
)
def test_functional_forms_against_pytorch(name, function, vectors, rng):
    torch = pytest.importorskip("torch")
    groups = [
        [rng.normal(size=n) for n in shapes] for shapes in ([(2, 3), (3, 4)], vectors) if shapes
    ]

    def compare(ours, theirs):
        if isinstance(theirs, tuple):
            assert isinstance(ours, tuple)
            for pair in zip(ours, theirs, strict=True):
                compare(*pair)
        else:
            assert not ours.requires_grad
            assert_allclose(ours, theirs.numpy(), 1e-12, 1e-14, strict=True)

    with autograd.no_grad():
        ours = getattr(autograd, name)(
            function, *[tuple(map(tensor.from_numpy, g)) for g in groups]
        )
    peer = getattr(torch.autograd.functional, name)
    compare(ours, peer(function, *[tuple(map(torch.tensor, g)) for g in groups]))


def test_functional_forms_can_be_differentiated():
    for form in autograd.jacobian, autograd.hessian:
        assert autograd.gradcheck(
            lambda x, form=form: form(lambda x: (x.sin() * x[0]).sum(), x, create_graph=True),
            leaf(3),
        )
    for form in autograd.jvp, autograd.vjp:
        assert autograd.gradcheck(
            lambda x, v, form=form: form(F.softmax, x, v, create_graph=True), [leaf(3), leaf(3)]
        )


def test_functional_forms_name_what_is_wrong():
    with pytest.raises(ValueError, match=r"hessian: .* one number, not shapes \[\(3,\)\]"):
        autograd.hessian(tensor.sin, leaf(3))
    with pytest.raises(ValueError, match=r"jvp: v must have the shapes \[\(3,\)\]"):
        autograd.jvp(tensor.sin, leaf(3), leaf(2))
    with pytest.raises(TypeError, match="jacobian: only floats"):
        autograd.jacobian(tensor.sin, tensor.arange(3))
    assert autograd.jacobian(lambda x: x[:0], leaf(3)).shape == (0, 3)


def test_a_tensor_that_is_kept_as_an_attribute_cannot_be_differentiated_through():
    class Exp(autograd.Function):
        backward_is_ops = True

        @staticmethod
        def forward(context, x):
            context.slope = x.exp()
            return x.exp()

        @staticmethod
        def backward(context, dy):
            return dy * context.slope

    with pytest.raises(GradientError, match=r"slope.*save_for_backward"):
        autograd.hessian(lambda x: Exp.apply(x).sum(), leaf(1))
