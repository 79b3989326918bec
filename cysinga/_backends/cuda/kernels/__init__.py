"""Each .cu file has the kernels of one job, and the .py file beside it plans their launches."""

from cysinga._backends.cuda.kernels import (  # noqa: F401
    attention,
    batch_norm,
    classification,
    concatenate,
    convolution,
    elementwise,
    embedding,
    layer_norm,
    lrn,
    matmul,
    pooling,
    random,
    recurrence,
    reductions,
    resample,
    scans,
    selection,
    sorting,
    updates,
)
