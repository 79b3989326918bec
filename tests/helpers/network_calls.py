"""Calls of the networks' functions, for tests that compare two ways of running one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cysinga import functional as F
from cysinga import metric, tensor
from cysinga._ops import recurrence


def in_16_bits(values, dtype):
    """Values that both float16 and bfloat16 hold exactly."""
    return values.astype("bfloat16").astype("float16").astype(dtype)


class NetworkCall(NamedTuple):
    name: str
    function: Callable
    shapes: tuple  # of its float operands

    def operands(self, dtype, device=None):
        random = np.random.default_rng(0)
        arrays = (in_16_bits(random.standard_normal(shape), dtype) for shape in self.shapes)
        return [tensor.from_numpy(x, device, requires_grad=True) for x in arrays]

    def results(self, dtype, device=None):
        """The outputs and then the gradients, as arrays."""
        operands = self.operands(dtype, device)
        outputs = self.function(*operands)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for y in outputs:
            if y.requires_grad:
                weights = in_16_bits(np.cos(np.arange(y.size)), y.dtype)
                y.backward(weights.reshape(y.shape), retain_graph=True)
        gradients = [x.grad for x in operands if x.grad is not None]
        return [tensor.to_numpy(y) for y in (*outputs, *gradients)]


CALLS = []


def call(name, function, *shapes):
    CALLS.append(NetworkCall(name, function, shapes))


def ints(like, *values):
    return tensor.from_numpy(np.array(values), like.device)


def channels_last(x):
    return x.transpose(0, 2, 3, 1).contiguous().transpose(0, 3, 1, 2)


def recurrent(name, gates, states, **options):
    def function(x, *operands):
        lengths = ints(x, 4, 0, 2) if options.get("reverse") else None
        return getattr(recurrence, name)(x, *operands, lengths=lengths, **options)

    shapes = (4, 3, 5), (6 * gates, 5), (6 * gates, 6), (6 * gates,), (6 * gates,)
    call(f"{name} {options}", function, *shapes, *[(3, 6)] * states)
    call(f"{name} {options} bare", function, *shapes[:3])


def attention(name, mask=lambda _: None, **options):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask(q), **options)

    call(f"attention {name}", function, (2, 3, 5, 4), (2, 1, 6, 4), (3, 6, 7))


IMAGES, SIGNALS = (3, 4, 7, 6), (3, 4, 9)

# fmt: off
call("softmax", lambda x: F.softmax(x, 1), IMAGES)
call("softmax channels last", lambda x: F.softmax(channels_last(x), 1), IMAGES)
call("softmax of large scores", lambda x: F.softmax(x * 1024), (5, 9))
call("softmax empty", F.softmax, (2, 0))
call("log_softmax", lambda x: F.log_softmax(x.mT), SIGNALS)
call("cross entropy", lambda x: F.softmax_cross_entropy(x, ints(x, 2, 0, 4)), (3, 5))
call("accuracy", lambda x: metric.Accuracy()(x, ints(x, 2, 0, 4)), (3, 5))
call("var", lambda x: x.var((0, 2), ddof=1), IMAGES)
call("norm 1", lambda x: x.norm(1, 1), SIGNALS)
call("norm 2", lambda x: x.norm(), SIGNALS)
call("layer_norm", lambda x, w, b: F.layer_norm(x, (7, 6), w, b), IMAGES, (7, 6), (7, 6))
call("layer_norm bare", lambda x: F.layer_norm(x.mT, 4, eps=0.5), SIGNALS)
call("layer_norm empty", lambda x, w: F.layer_norm(x, 4, w), (0, 4), (4,))
call("rms_norm", lambda x, w: F.rms_norm(x, (7, 6), w), IMAGES, (7, 6))
call("rms_norm bare", lambda x: F.rms_norm(x.mT, 4, eps=0.5), SIGNALS)
call("rms_norm empty", lambda x, w: F.rms_norm(x, 4, w), (0, 4), (4,))
call("batch_norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGES, (4,), (4,))
call("batch_norm rows", lambda x: F.batch_norm(x, None, None, training=True), (5, 4))
call("batch_norm inference", lambda x, m, v, w, b: F.batch_norm(x, m, abs(v), w, b),
     SIGNALS, *[(4,)] * 4)
call("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, (4,), (4,))
call("instance_norm", F.instance_norm, SIGNALS)
call("lrn odd", lambda x: F.lrn(x, 3, 0.5, 0.75, 2), IMAGES)
call("lrn even", lambda x: F.lrn(x, 4, 0.5), SIGNALS)
attention("plain")
attention("causal", is_causal=True, scale=0.3)
attention("masked", lambda q: q[..., :1] > 0, is_causal=True)
attention("dropout", dropout_p=0.25)
call("attention learnt mask", F.scaled_dot_product_attention, (5, 4), (6, 4), (6, 3), (5, 6))
for backwards in (False, True):
    recurrent("rnn", 1, 1, reverse=backwards, nonlinearity="relu" if backwards else "tanh")
    recurrent("gru", 3, 1, reverse=backwards)
    recurrent("gru", 3, 1, reverse=backwards, linear_before_reset=False)
    recurrent("lstm", 4, 2, reverse=backwards)
call("linear", F.linear, SIGNALS, (5, 9), (5,))
call("linear of a vector", F.linear, (9,), (5, 9))
call("embedding", lambda w: F.embedding(ints(w, [1, 3], [3, 0]), w, 0), (4, 5))
call("conv2d", lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, groups=2), IMAGES, (6, 2, 3, 2), (6,))
call("conv2d same", lambda x, w: F.conv2d(x, w, padding="same"), IMAGES, (3, 4, 2, 4))
call("conv1d", lambda x, w, b: F.conv1d(x, w, b, padding="same"), SIGNALS, (3, 4, 2), (3,))
call("conv_transpose2d", lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1),
     IMAGES, (4, 3, 3, 2), (3,))
call("conv_transpose1d", F.conv_transpose1d, (3, 4, 1), (4, 3, 3), (3,))
call("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES)
call("avg_pool1d", lambda x: F.avg_pool1d(x, 4, 3, 1, True), SIGNALS)
call("adaptive_max_pool1d", lambda x: F.adaptive_max_pool1d(x, 5), SIGNALS)
call("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGES)
call("interpolate", lambda x: F.interpolate(x, 13, mode="linear"), SIGNALS)
call("interpolate integers", lambda x: F.interpolate(x > 0, (5, 9)), IMAGES)
# fmt: on
