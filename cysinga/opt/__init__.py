"""Optimizers, their schedules, and what they can do to a gradient before using it.

Every optimizer has the methods of `Optimizer`.
"""

from typing import TYPE_CHECKING

from cysinga._utils.hints import module_getattr
from cysinga.opt._adaptive import AdaGrad, Adam, AdamW, RMSProp
from cysinga.opt._distributed import DistOpt
from cysinga.opt._gradients import L2, ClipGlobalNorm, ClipNorm, ClipValue
from cysinga.opt._lbfgs import LBFGS
from cysinga.opt._muon import Muon
from cysinga.opt._optimizer import Optimizer
from cysinga.opt._schedules import Cosine, Exponential, OneCycle, Piecewise, Plateau, Step
from cysinga.opt._sgd import SGD

__all__ = [
    "L2",
    "LBFGS",
    "SGD",
    "AdaGrad",
    "Adam",
    "AdamW",
    "ClipGlobalNorm",
    "ClipNorm",
    "ClipValue",
    "Cosine",
    "DistOpt",
    "Exponential",
    "Muon",
    "OneCycle",
    "Optimizer",
    "Piecewise",
    "Plateau",
    "RMSProp",
    "Step",
]

if not TYPE_CHECKING:  # a type checker would take this to mean that any name exists
    __getattr__ = module_getattr(
        __name__,
        {
            "Nesterov": "SGD(momentum=0.9, nesterov=True)",
            "StepLR": "lr=Step(...)",
            "MultiStepLR": "lr=Piecewise(...)",
            "ExponentialLR": "lr=Exponential(...)",
            "CosineAnnealingLR": "lr=Cosine(...)",
            "ReduceLROnPlateau": "lr=Plateau(...)",
            "Adagrad": "AdaGrad",
            "RMSprop": "RMSProp",
            "swa_utils AveragedModel EMA": "callback.EMA",
            "OneCycleLR": "lr=OneCycle(...)",
            "LambdaLR lr_scheduler": "a schedule, or a function of the epoch, as lr",
            "clip_grad_norm_ clip_grad_norm": "constraint=ClipGlobalNorm(...)",
        },
    )
