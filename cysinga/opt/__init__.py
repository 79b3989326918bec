"""Optimizers, their schedules, and what they can do to a gradient before using it."""

from cysinga.opt._gradients import L2, ClipNorm
from cysinga.opt._optimizer import Optimizer
from cysinga.opt._schedules import Cosine, Piecewise
from cysinga.opt._sgd import SGD

__all__ = ["L2", "SGD", "ClipNorm", "Cosine", "Optimizer", "Piecewise"]
