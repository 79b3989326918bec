"""Calls of the networks' functions, for tests that compare two ways of running one."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from cysinga import functional as F
from cysinga import linalg, metric, tensor
from cysinga._ops import recurrence
from cysinga._ops.attention import Settings
from cysinga._ops.quantized import QUANTIZED, quantized
from cysinga._ops.varlen_attention import CACHED_ATTENTION, varlen_attention


def in_16_bits(values, dtype):
    """Values that both float16 and bfloat16 hold exactly."""
    return values.astype("bfloat16").astype("float16").astype(dtype)


class NetworkCall(NamedTuple):
    name: str
    function: Callable
    shapes: tuple  # of its float operands
    peer: Callable | None = None  # the same in PyTorch, whose module it is given first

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


def call(name, function, *shapes, peer=None):
    CALLS.append(NetworkCall(name, function, shapes, peer))


def ints(like, *values):
    if not isinstance(like, tensor.Tensor):
        return like.new_tensor(values).long()
    return tensor.from_numpy(np.array(values), like.device)


def both(name, function, *shapes):
    """`function` takes our module of functions, or PyTorch's, and then the operands."""
    call(name, partial(function, F), *shapes, peer=lambda t, *x: function(t.nn.functional, *x))


def same(name, *shapes, **options):
    both(f"{name} {options} {shapes[0]}", lambda F, *x: getattr(F, name)(*x, **options), *shapes)


def factorized(name, function, *shapes):
    call(name, partial(function, linalg), *shapes, peer=lambda t, *x: function(t.linalg, *x))


def definite(a):
    return a @ a.mT / 4 + (a[..., :1] * 0 + 1) * (ints(a, *range(4))[:, None] == ints(a, *range(4)))


def signless(vectors, values, others):
    """What does not depend on the signs of the vectors."""
    return values, vectors * vectors, (vectors * values[..., None, :].sin()) @ others


def scattered(reduce, own):
    index = [0, 2, 0], [0, 1, 2], [2, 2, 0], [0, 2, 2], [2, 1, 0]
    call(
        f"scatter {reduce} {own}",
        lambda x, v: x.scatter(ints(x, *index), v, 0, reduce=reduce, include_self=own),
        (4, 3), (5, 3),
        peer=lambda _, x, v: x.scatter_reduce(0, ints(x, *index), v, reduce, include_self=own),
    )  # fmt: skip


def ctc(F, x, joined=False, **options):
    targets = [1, 1, 2], [3, 0, 0], [0, 0, 0], [2, 3, 2]
    targets = ints(x, 1, 1, 2, 3, 2, 3, 2) if joined else ints(x, *targets)
    lengths = ints(x, 6, 4, 3, 2 if options.get("zero_infinity") else 5), ints(x, 3, 1, 0, 3)
    return F.ctc_loss(x.log_softmax(2), targets, *lengths, **options)


def rotary_in_pytorch(torch, x, positions, base, interleaved):
    angles = positions[..., None] * base ** -(torch.arange(0, 8, 2, dtype=x.dtype) / 8)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)


def channels_last(x):
    return x.transpose(0, 2, 3, 1).contiguous().transpose(0, 3, 1, 2)


def recurrent(name, gates, states, **options):
    def function(x, *operands):
        lengths = ints(x, 4, 0, 2) if options.get("reverse") else None
        return getattr(recurrence, name)(x, *operands, lengths=lengths, **options)

    shapes = (4, 3, 5), (6 * gates, 5), (6 * gates, 6), (6 * gates,), (6 * gates,)
    call(f"{name} {options}", function, *shapes, *[(3, 6)] * states)
    call(f"{name} {options} bare", function, *shapes[:3])


def packed(causal, p):
    def function(q, k, v):
        return varlen_attention(q, k, v, ints(q, 0, 3, 3, 9), 7, Settings(causal, 0.4, p))

    return function


def attention(name, mask=lambda _: None, **options):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask(q), **options)

    call(f"attention {name}", function, (2, 3, 5, 4), (2, 1, 6, 4), (3, 6, 7))


IMAGES, SIGNALS = (3, 4, 7, 6), (3, 4, 9)
VOLUMES = 2, 4, 5, 6, 4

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

same("normalize", IMAGES)
same("normalize", SIGNALS, p=1)
same("glu", IMAGES)
same("cosine_similarity", SIGNALS, (4, 1))
same("cosine_similarity", SIGNALS, (3, 1, 9))
for rows, p in ((5, 2), (30, 2), (5, 1), (5, 3), (5, np.inf)):
    call(f"cdist {rows} {p}", lambda a, b, p=p: tensor.cdist(a, b, p), (2, rows, 3), (4, 3),
         peer=lambda t, a, b, p=p: t.linalg.vector_norm(a[:, :, None] - b, p, -1))
call("scatter", lambda x, v: x.scatter(ints(x, [2, 0], [1, 3]), v, 1), (2, 4), (2, 2),
     peer=lambda _, x, v: x.scatter(1, ints(x, [2, 0], [1, 3]), v))
for how in ("sum", "prod", "mean", "amax", "amin"):
    scattered(how, True), scattered(how, False)
call("index_add", lambda x, v: x.index_add(ints(x, 3, 0, 3), v, 1), SIGNALS, (3, 3, 9),
     peer=lambda _, x, v: x.index_add(1, ints(x, 3, 0, 3), v))
call("bincount", lambda w: tensor.bincount(ints(w, 3, 0, 3, 1), w, 6), (4,),
     peer=lambda _, w: w.new_zeros(6).index_add(0, ints(w, 3, 0, 3, 1), w))
for how in ("linear", "lower", "higher", "nearest", "midpoint"):
    call(f"quantile {how}", lambda x, how=how: x.quantile([0, 0.3, 0.9], 2, method=how), SIGNALS,
         peer=lambda _, x, how=how: x.quantile(x.new_tensor([0, 0.3, 0.9]), 2, interpolation=how))
same("pixel_shuffle", (2, 8, 3, 2), upscale_factor=2)
same("pixel_unshuffle", (3, 6, 9), downscale_factor=3)
same("unfold", IMAGES, kernel_size=(3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1))
same("unfold", IMAGES[1:], kernel_size=3, stride=3)
same("fold", (2, 12, 16), output_size=(7, 6), kernel_size=(3, 2), dilation=(1, 2), padding=(1, 0),
     stride=(2, 1))
same("fold", (9, 4), output_size=(7, 8), kernel_size=3, stride=3)
for how in ("bilinear", "nearest", "bicubic"):
    for number, edge in enumerate(("zeros", "border", "reflection")):
        same("grid_sample", IMAGES, (3, 4, 5, 2), mode=how, padding_mode=edge,
             align_corners=(number + len(how)) % 2 == 0)
same("grid_sample", (1, 2, 3, 4), (1, 5, 2, 2), align_corners=False)
same("interpolate", IMAGES, scale_factor=(1.1, 2), mode="bicubic")
same("grid_sample", VOLUMES, (2, 2, 3, 2, 3), align_corners=False)
same("affine_grid", (2, 2, 3), size=(2, 1, 4, 1), align_corners=False)
same("affine_grid", (2, 3, 4), size=(2, 1, 3, 4, 2), align_corners=True)
same("interpolate", IMAGES, size=(12, 4), mode="bicubic")
same("interpolate", IMAGES, scale_factor=1.7, mode="bicubic", align_corners=True)
same("interpolate", IMAGES, size=(3, 9), mode="area")
same("interpolate", VOLUMES, size=(7, 4, 6), mode="trilinear")
same("interpolate", VOLUMES, scale_factor=2)
call("rotary_embedding", F.rotary_embedding, (2, 3, 5, 8),
     peer=lambda t, x: rotary_in_pytorch(t, x, t.arange(5), 1e4, False))
call("rotary_embedding interleaved",
     lambda x: F.rotary_embedding(x, ints(x, [[9000]], [[4]]), base=50, interleaved=True),
     (2, 3, 1, 8),
     peer=lambda t, x: rotary_in_pytorch(t, x, ints(x, [[9000]], [[4]]), 50, True))
same("scaled_dot_product_attention", (2, 6, 5, 4), (2, 2, 5, 4), (2, 2, 5, 3), is_causal=True,
     enable_gqa=True)
same("scaled_dot_product_attention", (4, 3, 4), (2, 5, 4), (2, 5, 4), (4, 1, 5), enable_gqa=True)
same("conv3d", VOLUMES, (6, 2, 3, 2, 3), (6,), stride=(2, 1, 2), padding=(1, 0, 2), groups=2)
same("conv3d", VOLUMES[1:], (3, 4, 2, 3, 3), padding="same", dilation=(3, 1, 1))
same("conv_transpose3d", (2, 4, 3, 2, 3), (4, 3, 3, 2, 2), (6,), stride=(3, 2, 1),
     padding=(1, 0, 0), output_padding=(2, 1, 0), groups=2)
same("conv2d", IMAGES[1:], (3, 4, 3, 3))
same("conv_transpose1d", SIGNALS[1:], (4, 3, 3))
same("max_pool3d", VOLUMES, kernel_size=(2, 3, 3), stride=2, padding=1, ceil_mode=True)
same("max_pool2d", IMAGES[1:], kernel_size=2)
for counted in (False, True):
    same("avg_pool3d", VOLUMES, kernel_size=3, stride=2, padding=1, count_include_pad=counted)
same("adaptive_avg_pool3d", VOLUMES, output_size=(2, 4, None))
same("adaptive_max_pool3d", VOLUMES[1:], output_size=3)
both("batch_norm 3d", lambda F, x, w: F.batch_norm(x, None, None, w, None, True), VOLUMES, (4,))
both("nll_loss", lambda F, x: F.nll_loss(x, ints(x, 2, 0, 4), ignore_index=0), (3, 5))
both("nll_loss of one", lambda F, x: F.nll_loss(x, ints(x, 2)[0], reduction="none"), (5,))
both("binary_cross_entropy", lambda F, x, t: F.binary_cross_entropy(x.sigmoid(), t.sigmoid()),
     SIGNALS, SIGNALS)
both("kl_div", lambda F, x, t: F.kl_div(x, t.softmax(1), reduction="batchmean"), SIGNALS, SIGNALS)
same("kl_div", SIGNALS, SIGNALS, reduction="sum", log_target=True)
same("smooth_l1_loss", SIGNALS, SIGNALS, beta=0.7)
same("smooth_l1_loss", (5,), (5,), beta=0, reduction="none")
both("ctc_loss", ctc, (6, 4, 4))
both("ctc_loss joined", partial(ctc, joined=True, reduction="none", zero_infinity=True), (6, 4, 4))
factorized("solve", lambda L, a, b: L.solve(definite(a) + a / 8, b), (2, 4, 4), (3, 1, 4, 2))
factorized("solve for many", lambda L, a, b: L.solve(definite(a) + a / 8, b), (4, 4), (3, 4, 2))
factorized("solve for a vector", lambda L, a, b: L.solve(definite(a), b), (2, 4, 4), (4,))
factorized("solve_triangular", lambda L, a, b: L.solve_triangular(definite(a), b, upper=True),
           (2, 4, 4), (4, 3))
factorized("inv", lambda L, a: L.inv(definite(a) + a / 8), (2, 4, 4))
factorized("det", lambda L, a: L.det(a), (3, 3, 3))
factorized("slogdet", lambda L, a: tuple(L.slogdet(a)), (3, 3, 3))
factorized("cholesky", lambda L, a: L.cholesky(definite(a)), (2, 4, 4))
factorized("eigh", lambda L, a: signless((e := L.eigh(a + a.mT))[1], e[0], e[1].mT), (2, 4, 4))
for shape in ((2, 5, 3), (3, 5), (4, 4)):
    factorized(f"qr {shape}", lambda L, a: tuple(L.qr(a)), shape)
    factorized(f"svd {shape}", lambda L, a: signless(*L.svd(a, False)), shape)
call("singular values", lambda a: (linalg.svd(a, compute_uv=False),
                                   linalg.svd(a.detach(), compute_uv=False)), (2, 3, 5),
     peer=lambda t, a: (t.linalg.svdvals(a), t.linalg.svdvals(a.detach())))
call("varlen_attention", packed(False, 0), (3, 11, 4), (3, 11, 4), (3, 11, 5))
call("varlen_attention dropout", packed(True, 0.25), (4, 11, 4), (2, 11, 4), (2, 11, 4))
call("cached_attention",
     lambda *x: CACHED_ATTENTION(*(it.detach() for it in x), ints(x[0], 4), 0.3),
     (2, 3, 37), (2, 7, 37), (2, 7, 37))
call("quantized_conv2d", lambda x: QUANTIZED(x, *quantized(ints(x, *np.tri(7, 5)) - 3), None, None),
     (3, 5))
# fmt: on
