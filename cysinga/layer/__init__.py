"""Layers: the pieces that models are made of. Each has the methods of `Layer`.

In shapes, N is the batch, C the channels, L the length, and D, H and W the depth, height and
width. Convolutions, pools and instance norms also take one sample with no N.
"""

from typing import TYPE_CHECKING

from cysinga._utils.hints import module_getattr
from cysinga.layer._activation import (
    ELU,
    GELU,
    GLU,
    SELU,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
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
from cysinga.layer._attention import MultiheadAttention
from cysinga.layer._base import Layer, from_config
from cysinga.layer._cells import GRUCell, LSTMCell
from cysinga.layer._collections import ModuleDict, ModuleList
from cysinga.layer._containers import Concatenate, Residual
from cysinga.layer._convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from cysinga.layer._layer_norm import LayerNorm, RMSNorm
from cysinga.layer._linear import Embedding, Linear
from cysinga.layer._normalization import (
    LRN,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from cysinga.layer._parameter import Buffer, Parameter
from cysinga.layer._pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool1d,
    GlobalAvgPool2d,
    GlobalMaxPool1d,
    GlobalMaxPool2d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Upsample,
)
from cysinga.layer._recurrent import GRU, LSTM, RNN
from cysinga.layer._shape import Flatten, Identity, PixelShuffle, PixelUnshuffle, Reshape, Transpose
from cysinga.layer._transformer import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "GRU",
    "LRN",
    "LSTM",
    "RNN",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Buffer",
    "Concatenate",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Embedding",
    "Flatten",
    "GRUCell",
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
    "InstanceNorm3d",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "PReLU",
    "Parameter",
    "PixelShuffle",
    "PixelUnshuffle",
    "RMSNorm",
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
    "TransformerDecoderLayer",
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
            "ParameterList ParameterDict": "a plain list or dict",
            "Dense LazyLinear": "Linear",
            "Unflatten": "Reshape",
            "Permute": "Transpose",
            "TransformerEncoder": "a list of TransformerEncoderLayer",
            "TransformerDecoder": "a list of TransformerDecoderLayer",
            "LocalResponseNorm": "LRN",
            "ZeroPad2d ReflectionPad2d ReplicationPad2d": "tensor.pad, or a Conv2d's padding_mode",
        },
    )
