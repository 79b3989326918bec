"""The operations of neural networks, as functions. Images are (batch, channels, height, width)."""

from typing import TYPE_CHECKING

from cysinga._ops.activations import (
    elu,
    gelu,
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
from cysinga._ops.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from cysinga._ops.embedding import embedding, one_hot
from cysinga._ops.layer_norm import layer_norm
from cysinga._ops.losses import (
    binary_cross_entropy_with_logits,
    huber_loss,
    l1_loss,
    mse_loss,
    softmax_cross_entropy,
)
from cysinga._ops.normalization import batch_norm, group_norm, instance_norm, lrn
from cysinga._ops.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from cysinga._ops.products import linear
from cysinga._ops.random import dropout, dropout1d, dropout2d
from cysinga._ops.resampling import interpolate
from cysinga._ops.rms_norm import rms_norm
from cysinga._ops.table import relu, sigmoid, tanh
from cysinga._utils.hints import module_getattr

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "dropout",
    "dropout1d",
    "dropout2d",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "lrn",
    "max_pool1d",
    "max_pool2d",
    "mish",
    "mse_loss",
    "one_hot",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "softsign",
    "tanh",
]

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists
    __getattr__ = module_getattr(
        __name__,
        {
            "cross_entropy nll_loss": "softmax_cross_entropy",
            "binary_cross_entropy": "binary_cross_entropy_with_logits, without the last sigmoid",
            "smooth_l1_loss": "huber_loss",
            "local_response_norm": "lrn",
            "pad": "tensor.pad",
        },
    )
