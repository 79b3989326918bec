"""The sequential model."""

import warnings
from typing import Any, Self

from cysinga._io.config import saveable
from cysinga._model.model import Model
from cysinga._model.objective import Criterion, Metrics
from cysinga._model.scores import ScoreKind
from cysinga.layer import Sigmoid, Softmax
from cysinga.layer._containers import Chain
from cysinga.loss import BinaryCrossEntropyWithLogits, SoftmaxCrossEntropy
from cysinga.opt import Optimizer


@saveable
class FeedForwardNet(Chain, Model):
    """A `Model` of layers applied one after another. It is a layer itself, so nets can be nested.

    ``net.add(layer)`` appends a layer, and ``net[i]`` reads or replaces one. One with a name is
    also the attribute of that name, and its parameters are "name.weight" in place of "0.weight".

    Args:
        layers: In order. Each takes the output of the one before it.
        name: Its own name, within another net.

    Example:
        >>> net = cs.FeedForwardNet([layer.Linear(8), layer.ReLU(), layer.Linear(3, name="head")])
        >>> net(tensor.ones((5, 4))).shape
        (5, 3)
        >>> [name for name, _ in net.named_parameters()]
        ['0.weight', '0.bias', 'head.weight', 'head.bias']
    """

    def compile(
        self,
        optimizer: Optimizer | None,
        loss: Criterion,
        metrics: Metrics = None,
        *,
        mixed_precision: Any = None,
    ) -> Self:
        last = self[-1] if self._keys else None
        if isinstance(last, Softmax) and isinstance(loss, SoftmaxCrossEntropy):
            warnings.warn(
                "compile: the net ends in Softmax, and SoftmaxCrossEntropy applies another; drop "
                "the layer, or use CrossEntropy",
                stacklevel=2,
            )
        if isinstance(last, Sigmoid) and isinstance(loss, BinaryCrossEntropyWithLogits):
            warnings.warn(
                "compile: the net ends in Sigmoid, and BinaryCrossEntropyWithLogits applies "
                "another; drop the layer",
                stacklevel=2,
            )
        return super().compile(optimizer, loss, metrics, mixed_precision=mixed_precision)

    def _score_kind(self) -> ScoreKind | None:
        last = self[-1] if self._keys else None
        if isinstance(last, Sigmoid | Softmax):
            return "probabilities"
        return super()._score_kind() or (last._score_kind() if isinstance(last, Model) else None)
