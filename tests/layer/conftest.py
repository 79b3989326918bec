"""The comparison of a layer with PyTorch's in float64."""

import numpy as np
import pytest

from cysinga import layer, tensor


def flat(value):
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in flat(part)]
    return [] if value is None else [value]


def run(module, convert, call, arguments, options):
    """The outputs, and then the gradients of the arguments and the parameters."""

    def given(value):
        if isinstance(value, tuple):
            return tuple(map(given, value))
        return convert(value, requires_grad=value.dtype == float)

    def upstream(y):
        return np.random.default_rng(tuple(y.shape)).standard_normal(y.shape)

    arguments = given(arguments)
    options = {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    outputs = flat(call(*arguments, **options))
    sum((y * convert(upstream(y))).sum() for y in outputs).backward()
    leaves = flat(arguments) + [parameter for _, parameter in module.named_parameters()]
    return [np.asarray(t.detach()) for t in outputs + [leaf.grad for leaf in leaves]]


@pytest.fixture
def compare():
    """PyTorch's weights, loaded by name, must give its values and gradients."""
    torch = pytest.importorskip("torch")

    def compare(kind, sizes, settings, *arguments, torch_call=None, infer=False, **options):
        torch.manual_seed(0)
        theirs = getattr(torch.nn, kind)(*sizes, **settings).double()
        for parameter in theirs.parameters():
            torch.nn.init.normal_(parameter, std=0.4)
        ours = getattr(layer, kind)(*sizes[infer:], **settings, dtype="float64")
        ours.load_state_dict({name: t.numpy() for name, t in theirs.state_dict().items()})
        assert list(ours.state_dict()) == list(theirs.state_dict())
        call = theirs if torch_call is None else lambda *a, **o: torch_call(theirs, *a, **o)
        expected = run(theirs, torch.tensor, call, arguments, options)
        found = run(ours, tensor.from_numpy, ours, arguments, options)
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-10, strict=True)

    return compare
