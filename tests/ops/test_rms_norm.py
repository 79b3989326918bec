import nn_reference as reference
import numpy as np
import pytest

from cysinga import autograd, functional, tensor


@pytest.mark.parametrize("shape", [(1, 3), (150, 37), (3, 5, 8), (9, 1100)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_values_and_gradients(variant, shape, dtype, tolerance, rng):
    x, dy, weight = rng.normal(2, 1, shape), rng.normal(size=shape), rng.uniform(0.5, 2, shape[-1])
    ours = [tensor.from_numpy(a.astype(dtype), requires_grad=True) for a in (x, weight)]
    y = functional.rms_norm(ours[0], shape[-1], ours[1], 1e-3)
    y.backward(dy)
    scale = ((x * x).mean(-1, keepdims=True) + 1e-3) ** -0.5
    dx = scale * (dy * weight - x * scale**2 * (dy * weight * x).mean(-1, keepdims=True))
    dweight = (dy * x * scale).reshape(-1, shape[-1]).sum(0)
    pairs = (y.detach(), x * scale * weight), (ours[0].grad, dx), (ours[1].grad, dweight)
    assert max(reference.relative_error(*pair) for pair in pairs) < tolerance


def test_gradients_over_several_axes(rng):
    x, weight = (tensor.from_numpy(rng.normal(size=s), None, True) for s in [(2, 3, 4), (3, 4)])
    assert autograd.gradcheck(functional.rms_norm, (x, (3, 4), weight))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_small_large_and_infinite_rows_are_as_in_pytorch(dtype):
    torch = pytest.importorskip("torch")
    x = np.array([[0, 0], [1e-3, 1e-3], [1e-8, 3e-8], [6e4, -6e4], [1, np.inf]], dtype)
    expected = torch.nn.functional.rms_norm(torch.from_numpy(x), (2,)).numpy()
    found = np.asarray(functional.rms_norm(tensor.from_numpy(x), 2))
    np.testing.assert_allclose(found, expected, 4 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((2,), "does not end in"), ((3, tensor.ones(2)), "weight has shape"), ((3, None, -1), "eps")],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=f"rms_norm: .*{message}"):
        functional.rms_norm(tensor.zeros((2, 3)), *arguments)
