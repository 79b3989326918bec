"""Comparing a compiled PyTorch model with its eager self."""

import copy

import pytest

import cysinga as cs

torch = pytest.importorskip("torch")


def compiled(model, **options):
    return torch.compile(model, backend="cysinga", **options)


def assert_close(ours, theirs, tolerance=5e-5):
    """Relative to the largest of the peer's values."""
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, tolerance)
    elif theirs is None or not theirs.is_floating_point() or not theirs.numel():
        torch.testing.assert_close(ours, theirs)
    else:
        scale = max(float(theirs.detach().abs().max()), 1e-3)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def gradients_of(model):
    """Together, since one that should be zero is all rounding."""
    return torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])


def assert_same_as_eager(model, script, tolerance=5e-5, **options):
    """``script(forward, model)`` gives tensors. Returns the profile's rows, by operation."""
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = script(twin, twin)
    torch.manual_seed(1)
    with cs.profile() as profile:
        found = script(compiled(model, **options), model)
    assert_close(found, expected, tolerance)
    assert_close(list(model.buffers()), list(twin.buffers()), tolerance)
    has_gradients = [it.grad is not None for it in twin.parameters()]
    assert [it.grad is not None for it in model.parameters()] == has_gradients
    if any(has_gradients):
        assert_close(gradients_of(model), gradients_of(twin), tolerance)
    names = [row["name"] for row in profile.rows("operation")]
    assert any(not name.startswith("PyTorch") for name in names)
    return names


def left_to_torch(names):
    """But for its writing of inputs and buffers."""
    return {name.split("::")[-1] for name in names if name.startswith("PyTorch")} - {"copy_"}
