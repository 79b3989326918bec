"""Layers: the pieces that models are made of."""

from cysinga.layer._activation import Dropout, ReLU, Sigmoid, Softmax, Tanh
from cysinga.layer._base import Layer, from_config
from cysinga.layer._convolution import Conv2d
from cysinga.layer._linear import Flatten, Linear
from cysinga.layer._normalization import LRN, BatchNorm2d
from cysinga.layer._parameter import Buffer, Parameter
from cysinga.layer._pooling import AvgPool2d, GlobalAvgPool2d, MaxPool2d

__all__ = [
    "LRN",
    "AvgPool2d",
    "BatchNorm2d",
    "Buffer",
    "Conv2d",
    "Dropout",
    "Flatten",
    "GlobalAvgPool2d",
    "Layer",
    "Linear",
    "MaxPool2d",
    "Parameter",
    "ReLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "from_config",
]
