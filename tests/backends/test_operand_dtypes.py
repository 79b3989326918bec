"""A kernel declines the dtypes that it cannot read. The GPU's planners need no GPU for this."""

import functools

import pytest

from cysinga import autograd, functional, graph, linalg, metric, opt, tensor
from cysinga._backends.cpu import runtime
from cysinga._backends.cuda import kernels  # noqa: F401
from cysinga._backends.cuda.launcher import PLANNERS, Launch, Options, Plan
from cysinga._backends.cuda.program import view_of
from cysinga._core import DTYPES, dtype_code, launch
from cysinga._engine.observer import Observer, observed_by, unobserved
from cysinga._ops import recurrence
from cysinga._ops.attention import Settings
from cysinga._ops.elementwise import KERNELS as ROWS
from cysinga._ops.quantized import QUANTIZED, quantized
from cysinga._ops.varlen_attention import CACHED_ATTENTION, varlen_attention

REDUCTIONS = {"sum", "prod", "min", "max", "sum_abs", "sum_squares", "find"}
CONVERTING = {*ROWS, *REDUCTIONS, "chain", "copy", "concatenate", "scan"}
PREPARING = {"conv2d_prepare", "matmul_prepare"}
# On the GPU, these operands may be the only one to have 16 bits.
MAY_HAVE_16_BITS = {("batch_statistics", 4), ("layer_norm", 0), ("layer_norm_gradient", 7)}
MAY_HAVE_16_BITS |= {("matmul", 1), ("softmax_cross_entropy", 2)}
CHECKED = sorted(runtime.kernel_names() - CONVERTING)


class Collector(Observer):
    def __init__(self):
        super().__init__()
        self.launches = {}

    def launch(self, kernel, outputs, inputs, *arguments):
        self.launches.setdefault(kernel, []).append((outputs, inputs, *arguments))
        with unobserved():
            launch(kernel, outputs, inputs, *arguments)


def use_every_kernel(dtype):
    def leaf(*shape):
        x = tensor.randn(shape, dtype)
        x.requires_grad = True
        return x

    images, rows, ids = leaf(2, 4, 6, 6), leaf(3, 4), tensor.randint(0, 3, 3)
    heads, vector = leaf(2, 2, 3, 4), leaf(4)
    running = tensor.zeros(4, dtype), tensor.ones(4, dtype)
    results = [
        functional.conv2d(images, leaf(4, 4, 3, 3), vector),
        functional.batch_norm(images, *running, vector, vector, training=True),
        functional.max_pool2d(images, 2),
        functional.avg_pool2d(images, 2),
        functional.lrn(images, 3),
        functional.interpolate(images, scale_factor=2, mode="bilinear"),
        functional.layer_norm(rows, 4, vector, vector),
        functional.rms_norm(rows, 4, vector),
        functional.linear(rows, leaf(4, 4), vector),
        functional.softmax(rows),
        functional.softmax_cross_entropy(rows, ids),
        functional.embedding(ids, rows),
        functional.scaled_dot_product_attention(
            heads, heads, heads, tensor.zeros((3, 3), dtype), dropout_p=0.5
        ),
        recurrence.lstm(leaf(2, 3, 4), leaf(8, 4), leaf(8, 2), leaf(8), leaf(8), lengths=[2] * 3)[
            0
        ],
        functional.dropout(rows),
        varlen_attention(*[heads[0]] * 3, tensor.arange(2) * 3, 3, Settings(False, 1, 0.5)),
        CACHED_ATTENTION(*[heads[0].detach()] * 3, ids[:1], 1),
        QUANTIZED(tensor.ones((3, 4)), *quantized(rows), tensor.ones(3), None),
        tensor.zeros(2).index_add(tensor.zeros(2000, "int64"), tensor.ones(2000), 0),
        functional.grid_sample(images, leaf(2, 3, 3, 2)),
        functional.ctc_loss(leaf(4, 1, 3), [[1]], [4], [1]),
        *(rows.scatter(ids[:, None], rows, 0, reduce=how) for how in ("prod", "amax", "amin")),
        *(
            factorize(leaf(3, 3))[0]
            for factorize in (linalg.inv, linalg.qr, linalg.svd, linalg.eigh)
        ),
        linalg.det(linalg.cholesky(rows @ rows.T)),
        rows[ids],
        rows[rows > 0],
    ]
    sum(result.sum() for result in results).backward()
    opt.SGD([rows], lr=0.1, momentum=0.9, constraint=opt.ClipGlobalNorm(1)).step()
    opt.Adam([rows], amsgrad=True, constraint=opt.ClipGlobalNorm(1)).step()
    with autograd.no_grad():
        rows[ids] = 1
        metric.Accuracy(2)(rows, ids)
        tensor.argsort(rows)
        tensor.arange(3)


@functools.cache
def launches_in(dtype):
    with observed_by(collector := Collector()):
        use_every_kernel(dtype)
    launches = collector.launches
    # Only graph mode launches the rest.
    if dtype == "float32":
        (y,), (x, weight, _), *arguments = launches["conv2d"][0]
        launches["conv2d_prepare"] = [((tensor.zeros(1 << 16),), (x, weight, y), *arguments)]
        launches["matmul_prepare"] = [
            ((tensor.zeros(1 << 16),), (tensor.ones((4, 4)),) * 2, (), ())
        ]
    (dense,), inputs, *arguments = launches["embedding_gradient"][0]
    rows, slots = tensor.zeros((4, 4), dtype), tensor.zeros(len(dense), "int64")
    launches["sparse_embedding_gradient"] = [((rows, slots), inputs, *arguments)]
    for kernel in "sgd_update", "adaptive_update":
        outputs, (_, *inputs), *arguments = launches[kernel][0]
        launches[f"sparse_{kernel}"] = [(outputs, (rows, *inputs, slots), *arguments)]
    return launches


def on_cpu(kernel, outputs, inputs, *arguments):
    launch(kernel, outputs, inputs, *arguments)


def on_gpu(kernel, outputs, inputs, ints, reals, fault=None):
    views, count = [view_of(*pair) for pair in enumerate((*outputs, *inputs))], len(outputs)
    Plan(Launch(kernel, views[:count], views[count:], ints, reals), Options())


def cases():
    for kernel in CHECKED:
        for dtype in ("float32",) if kernel in PREPARING else ("float32", "float64"):
            yield kernel, dtype, on_cpu
            if kernel in PLANNERS:
                yield kernel, dtype, on_gpu


@pytest.mark.parametrize(("kernel", "dtype", "run"), list(cases()))
def test_a_wrong_dtype_in_any_operand_is_declined(kernel, dtype, run):
    for outputs, inputs, *arguments in launches_in(dtype)[kernel]:
        run(kernel, outputs, inputs, *arguments)
        checked = outputs if kernel == "argsort" else outputs + inputs
        for index, x in enumerate(checked):
            for wrong in [] if x is None else [each for each in DTYPES if each != x.dtype]:
                if kernel in ("uniform", "gaussian") and not index and wrong in ("f4", "f8"):
                    continue
                if (
                    run is on_gpu
                    and x.dtype == "f4"
                    and (kernel, index) in MAY_HAVE_16_BITS
                    and wrong.itemsize == 2
                ):
                    continue
                operands = [*outputs, *inputs]
                operands[index] = tensor.zeros(x.shape, wrong)
                changed = tuple(operands[: len(outputs)]), tuple(operands[len(outputs) :])
                with pytest.raises(TypeError, match=f"^{kernel}: .* no kernel .*{wrong}"):
                    run(kernel, *changed, *arguments)


@pytest.mark.parametrize("run", [on_cpu, on_gpu])
@pytest.mark.parametrize("dtype", ["bool", "float16"])
@pytest.mark.parametrize("kernel", ["conv2d", "matmul", "put_add", "layer_norm"])
def test_a_dtype_with_no_arithmetic_is_declined_though_all_operands_have_it(kernel, dtype, run):
    *operands, ints, reals, _ = launches_in("float32")[kernel][0]
    outputs, inputs = (
        tuple(x.as_type(dtype) if x is not None and x.dtype == "f4" else x for x in each)
        for each in operands
    )
    with pytest.raises(TypeError, match=f"^{kernel}: .*{dtype}"):
        run(kernel, outputs, inputs, ints, reals)


@pytest.mark.parametrize("dtype", ["int32", "float16"])
def test_a_row_declines_to_compute_in_a_dtype_that_it_has_no_loop_for(dtype):
    x = tensor.ones(4, dtype)
    with pytest.raises(TypeError, match=r"^exp: "):
        launch("exp", (x,), (x,), (dtype_code(dtype),))


def test_a_recorded_launch_is_declined_too():
    @graph.replay
    def step(x, weight):
        y = tensor.zeros((4, 4))
        launch("matmul", (y,), (x, weight, None))
        return y

    x = tensor.ones((4, 4))
    assert step(x, x).tolist() == [[4] * 4] * 4
    with pytest.raises(TypeError, match=r"^matmul: .*float32, float32, float16$"):
        step(x, x.as_type("float16"))
