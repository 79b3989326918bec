"""The operations of neural networks, as functions. Images are (batch, channels, height, width)."""

from typing import TYPE_CHECKING

from cysinga._ops.activations import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu6,
    selu,
    silu,
    softplus,
    softsign,
)
from cysinga._ops.attention import scaled_dot_product_attention
from cysinga._ops.classification import log_softmax, softmax
from cysinga._ops.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from cysinga._ops.ctc import ctc_loss
from cysinga._ops.distances import cosine_similarity, normalize
from cysinga._ops.embedding import embedding, one_hot
from cysinga._ops.grid_sample import affine_grid, grid_sample
from cysinga._ops.layer_norm import layer_norm
from cysinga._ops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
    softmax_cross_entropy,
)
from cysinga._ops.normalization import batch_norm, group_norm, instance_norm, lrn
from cysinga._ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from cysinga._ops.products import linear
from cysinga._ops.random import dropout, dropout1d, dropout2d, dropout3d
from cysinga._ops.resampling import interpolate
from cysinga._ops.rms_norm import rms_norm
from cysinga._ops.rotary import rotary_embedding
from cysinga._ops.table import relu, sigmoid, tanh
from cysinga._ops.windows import fold, pixel_shuffle, pixel_unshuffle, unfold
from cysinga._utils.hints import module_getattr

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "ctc_loss",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "fold",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "lrn",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softsign",
    "tanh",
    "unfold",
]

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists
    __getattr__ = module_getattr(
        __name__,
        {
            "cross_entropy": "softmax_cross_entropy",
            "local_response_norm": "lrn",
            "pad": "tensor.pad",
        },
    )
