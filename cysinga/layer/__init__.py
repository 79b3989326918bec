"""Layers: the pieces that models are made of. Each has the methods of `Layer`.

In shapes, N is the batch, C the channels, L the length, and H and W the height and width.
"""

from typing import TYPE_CHECKING

from cysinga._utils.hints import module_getattr
from cysinga.layer._activation import (
    ELU,
    GELU,
    SELU,
    Dropout,
    Dropout1d,
    Dropout2d,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Softsign,
    Tanh,
)
from cysinga.layer._attention import MultiheadAttention, TransformerEncoderLayer
from cysinga.layer._base import Layer, from_config
from cysinga.layer._containers import Concatenate, Residual
from cysinga.layer._convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from cysinga.layer._layer_norm import LayerNorm, RMSNorm
from cysinga.layer._linear import Embedding, Linear
from cysinga.layer._normalization import (
    LRN,
    BatchNorm1d,
    BatchNorm2d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
)
from cysinga.layer._parameter import Buffer, Parameter
from cysinga.layer._pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    GlobalAvgPool1d,
    GlobalAvgPool2d,
    GlobalMaxPool1d,
    GlobalMaxPool2d,
    MaxPool1d,
    MaxPool2d,
    Upsample,
)
from cysinga.layer._recurrent import GRU, LSTM, RNN
from cysinga.layer._shape import Flatten, Identity, Reshape, Transpose

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LRN",
    "LSTM",
    "RMSNorm",
    "RNN",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Buffer",
    "Concatenate",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "GlobalAvgPool1d",
    "GlobalAvgPool2d",
    "GlobalMaxPool1d",
    "GlobalMaxPool2d",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "Mish",
    "MultiheadAttention",
    "PReLU",
    "Parameter",
    "ReLU",
    "ReLU6",
    "Reshape",
    "Residual",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Softsign",
    "Tanh",
    "TransformerEncoderLayer",
    "Transpose",
    "Upsample",
    "from_config",
]

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists
    __getattr__ = module_getattr(
        __name__,
        {
            "Module": "Layer, or cysinga.Model",
            "Sequential": "cysinga.FeedForwardNet",
            "ModuleList ModuleDict ParameterList ParameterDict": "a plain list or dict",
            "Dense LazyLinear": "Linear",
            "Unflatten": "Reshape",
            "Permute": "Transpose",
            "TransformerEncoder": "a list of TransformerEncoderLayer",
        },
    )
