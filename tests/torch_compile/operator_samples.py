"""Run PyTorch's own samples of its operators through the back end, forward and backward.

It is a script, since importing the samples changes PyTorch's and Hypothesis's global settings.
"""

import argparse
import collections
import logging
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from cysinga._torch import lowering, segment
from cysinga._torch.aten import RULES
from cysinga.graph import EagerWarning

FUNCTIONS = """
    adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm
    binary_cross_entropy_with_logits conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d cosine_similarity cross_entropy elu embedding gelu glu group_norm hardsigmoid
    hardswish hardtanh huber_loss instance_norm interpolate l1_loss layer_norm leaky_relu linear
    logsigmoid max_pool1d max_pool2d mish mse_loss nll_loss normalize pad pixel_shuffle
    pixel_unshuffle prelu relu relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss
    softplus threshold upsample_bilinear upsample_nearest
"""
OTHERS = """
    T __getitem__ __rpow__ __rsub__ _native_batch_norm_legit _softmax_backward_data abs acos acosh
    add addcdiv addcmul addmm all amax amin any arange argmax argmin asin asinh atan atan2 atanh
    baddbmm bfloat16 bitwise_and bitwise_not bitwise_or bitwise_xor bmm bool cat ceil chunk clamp
    clamp_max clamp_min clone constant_pad_nd contiguous cos cosh cumsum diagonal div dot double eq
    erf exp expand expm1 fill flatten flip float floor floor_divide full full_like gather ge gt half
    index_add index_put index_select int isinf isnan le linalg.vector_norm log log10 log1p log2
    log_softmax logical_and logical_not logical_or logical_xor logsumexp long lt masked_fill matmul
    max maximum mean min minimum mm mul mv narrow native_layer_norm ne neg new_full new_ones
    new_zeros ones ones_like permute pow prod reciprocal remainder repeat reshape roll round rsqrt
    rsub scalar_tensor scatter scatter_add select select_scatter sgn sigmoid sign sin sinh slice
    slice_scatter softmax split split_with_sizes sqrt squeeze stack std sub sum t tan tanh transpose
    tril triu trunc unbind unsafe_split unsqueeze var var_mean view where zeros zeros_like
    torch.ops.aten._safe_softmax.default
"""
NAMES = {*OTHERS.split(), *(f"nn.functional.{name}" for name in FUNCTIONS.split())}
# Relative to the largest value.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SAMPLES_PER_GRAPH = 20

aten = torch.ops.aten


def with_number(op, **keywords):
    return {str(op): lambda x, _: op(x, 3, **keywords)}


# Overloads that no sample reaches, on the samples of their kin.
_BINARY = "add bitwise_and bitwise_or bitwise_xor eq ge gt le lt mul ne remainder rsub sub"
VARIANTS = {name: with_number(getattr(aten, name).Scalar) for name in _BINARY.split()}
VARIANTS["div"] = with_number(aten.div.Scalar_mode, rounding_mode="floor")
VARIANTS["pow"] = {"pow.Scalar": lambda x, _: 3**x}
VARIANTS["clamp_min"] = with_number(aten.clamp_min.default) | with_number(aten.clamp.default)
VARIANTS["clamp_max"] = with_number(aten.clamp_max.default)
VARIANTS["maximum"] = {"fill.Tensor": lambda x, y: aten.fill.Tensor(x, y.sum())}
VARIANTS["index_put"] = {"_unsafe_index": lambda x, indices: aten._unsafe_index(x, indices)}

lowered = collections.Counter()


def counting_lower(node):
    lowered[lowering.name_of(node.target)] += 1
    return lowering.lower(node)


def functions_and_samples(names, dtypes):
    """(name, function, dtype, samples). A sample is its arguments, and then a dict of keywords."""
    for info in (info for info in op_db if info.name in names):
        supported = info.supported_dtypes("cpu")
        for dtype in [it for it in dtypes if it in supported] or {torch.int64} & supported:
            tracks = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            torch.manual_seed(0)
            found = info.sample_inputs("cpu", dtype, tracks and dtype.is_floating_point)
            samples = [(it.input, *it.args, it.kwargs) for it in found]
            # Dropout is left out, as its noise is our own.
            samples = [it for it in samples if not it[-1].get("dropout_p")]
            is_seeded = "wrapper_set_seed" in getattr(info.op, "__code__", main.__code__).co_names
            plain = getattr(torch.nn.functional, info.name.split(".")[-1], None)
            yield info.full_name, plain if is_seeded else info.op, dtype, samples
            for name, function in VARIANTS.get(info.name, {}).items():
                pairs = [(*it[:2], {}) for it in samples if len(it) > 1]
                yield name, function, dtype, pairs


def outcome(function, samples):
    """Results, gradients, and the operands as they are afterwards."""
    samples = pytree.tree_map_only(torch.Tensor, fresh, samples)
    results = function(samples)
    leaves = [x for x in pytree.tree_leaves(results) if getattr(x, "requires_grad", False)]
    torch.manual_seed(1)
    if leaves:
        torch.autograd.backward(leaves, [torch.randn(y.shape).to(y.dtype) for y in leaves])
    operands = [[x for x in pytree.tree_leaves(it) if torch.is_tensor(x)] for it in samples]
    return [
        [*pytree.tree_leaves(y), *xs, *(x.grad for x in xs)]
        for y, xs in zip(results, operands, strict=True)
    ]


def fresh(x):
    is_dense = x.layout == torch.strided and 0 not in x.stride()
    copy = x.new_empty_strided(x.shape, x.stride()).detach().copy_(x.detach()) if is_dense else x
    return copy.detach().requires_grad_(x.requires_grad)


def difference(ours, theirs, dtype, check_dtype):
    for a, b in zip(ours, theirs, strict=True):
        scale = 0
        if torch.is_tensor(b) and b.is_floating_point():
            scale = max(TOLERANCES.get(dtype, 0), TOLERANCES[b.dtype])
            finite = b.detach()[b.isfinite()]
            scale *= max(float(finite.abs().max()) if finite.numel() else 0, 1)
        try:
            torch.testing.assert_close(
                a, b, rtol=0, atol=scale, equal_nan=True, check_dtype=check_dtype
            )
        except AssertionError as error:
            return " ".join(str(error).split())[:200]
    return None


def compare(function, samples, dtype):
    """For each sample: "agree", how it differs, or "skipped" if PyTorch cannot compile it."""

    @torch.compiler.allow_in_graph
    def call_all(samples):
        results = [function(*arguments, **keywords) for *arguments, keywords in samples]
        return pytree.tree_map_only(torch.Tensor, torch.clone, results)  # or we would make no view

    def through(backend, expected_of=samples):
        torch.compiler.reset()
        options = {"backend": backend, "dynamic": False, "fullgraph": True}
        try:
            expected = outcome(call_all, expected_of)
            found = outcome(torch.compile(lambda it: call_all(it), **options), samples)
        except Exception as error:
            return [" ".join(repr(error).split())[:300]] * len(samples)
        check = expected_of is samples
        return [difference(*pair, dtype, check) for pair in zip(found, expected, strict=True)]

    problems = through("cysinga")
    if len(samples) > 1:
        pairs = zip(samples, problems, strict=True)
        return [compare(function, [it], dtype)[0] if bad else "agree" for it, bad in pairs]
    if not any(problems):
        return ["agree"]
    if any(through("aot_eager")):
        return ["skipped"]
    wider = pytree.tree_map_only(torch.Tensor, in_float64, samples)
    return problems if any(through("cysinga", wider)) else ["agree with float64"]


def in_float64(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--most", type=int, default=10**6, help="samples of an operator")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    options = parser.parse_args()
    segment.lower = counting_lower
    logging.disable()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", EagerWarning)
    counts, dtypes = collections.Counter(), [getattr(torch, name) for name in options.dtypes]
    for name, function, dtype, samples in functions_and_samples(options.names, dtypes):
        samples = samples[:: -len(samples) // options.most or 1]
        for start in range(0, len(samples), SAMPLES_PER_GRAPH):
            some = samples[start : start + SAMPLES_PER_GRAPH]
            for sample, verdict in zip(some, compare(function, some, dtype), strict=True):
                is_right = verdict.startswith(("agree", "skipped"))
                counts[verdict if is_right else "differ"] += 1
                if not is_right:
                    shapes = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape), sample)
                    print(name, dtype, shapes, verdict, flush=True)
    print(dict(counts), f"through {len(lowered.keys() & RULES)} of {len(RULES)} operations")
    print("Not reached:", *sorted(RULES.keys() - lowered.keys()))
    sys.exit(counts["differ"] > 0 or counts["agree"] < 10 * counts["skipped"])


if __name__ == "__main__":
    main()
