"""The optimizer that makes the ranks of an MPI job train one model."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from cysinga._core import observer
from cysinga._distributed import data_parallel, process_group, replicas
from cysinga._distributed.all_reduce import AllReduce
from cysinga._distributed.buckets import Buckets, Compression
from cysinga._engine.observer import on_host, unobserved
from cysinga._engine.pytree import tree_leaves
from cysinga.opt._groups import ParamGroup
from cysinga.opt._lbfgs import LBFGS
from cysinga.opt._loss_scale import LossScale
from cysinga.opt._optimizer import Optimizer
from cysinga.tensor import Tensor

_T = TypeVar("_T")
_STEPS_BETWEEN_CHECKS = 1024


class DistOpt(Optimizer):
    """Wraps an optimizer, so that the ranks started by ``mpiexec`` or ``srun`` train one model.

    Every rank gets rank 0's weights and random state. From then on, `backward` gives each
    parameter the gradient of the whole batch. In a process that is alone, it changes nothing.
    Attributes such as `lr` are those of `optimizer`.

    The options send less. What they leave out of a gradient is added to the next one.

    Args:
        optimizer: The one that takes the steps, on every rank.
        float16: Whether to send values as float16.
        top_k: Send only this fraction of each rank's values, the largest in magnitude.
        threshold: Send only the values of at least this magnitude.

    Raises:
        ImportError: If there are several ranks, but no mpi4py.

    Example:
        Under ``mpiexec -n 4 python train.py``, each rank takes 4 samples of each batch of 16.

        >>> x = np.ones((64, 2), np.float32)
        >>> net = cs.FeedForwardNet([layer.Linear(2)])
        >>> net = net.compile(opt.DistOpt(opt.SGD(lr=0.1)), loss.MSE())
        >>> _ = net.fit(x, x, batch_size=16, verbose=False)
        >>> net.optimizer.steps
        4
    """

    _unwatched = ("_ddp", "_buckets", "_model", "_synced", "_managed", "_step_count")
    _OWN = frozenset((*_unwatched, "optimizer", "_compression"))

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        float16: bool = False,
        top_k: float | None = None,
        threshold: float | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistOpt):
            raise TypeError(f"DistOpt: expected an optimizer such as opt.SGD(), not {optimizer!r}")
        if isinstance(optimizer, LBFGS):
            raise TypeError("DistOpt: LBFGS searches by a loss that each rank has only a part of")
        self.optimizer = optimizer
        self._compression = Compression.checked(float16, top_k, threshold)
        self._join(None)
        if self._ddp is not None and optimizer._given is not None:
            self._sync()

    def _join(self, model: Any) -> None:
        group = process_group.current()
        self._model: Any = None if model is None else weakref.ref(model)
        self._synced: list[int] | None = None  # the tensors that rank 0 last sent
        self._managed: tuple[object, set[Tensor]] = None, set()
        self._step_count = 0
        self._buckets = None if group is None else Buckets(group, self._compression)
        self._ddp = None if group is None else data_parallel.register(group, self)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN:
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            vars(self)[name] = value
        else:
            setattr(self.optimizer, name, value)

    def __repr__(self) -> str:
        options = self._compression._asdict().items()
        shown = "".join(f", {name}={value!r}" for name, value in options if value)
        return f"DistOpt({self.optimizer!r}{shown})"

    def __getstate__(self) -> dict[str, Any]:
        model = None if self._model is None else self._model()
        return {"optimizer": self.optimizer, "compression": self._compression, "model": model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer, self._compression = state["optimizer"], state["compression"]
        self._join(state["model"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def _settings(self) -> dict[str, Any]:
        return self.optimizer._settings()

    @property
    def _groups(self) -> tuple[ParamGroup, ...]:  # type: ignore[override]
        return self.optimizer._groups

    def _named_state(self) -> dict[str, Tensor]:
        return self.optimizer._named_state()

    def _current_rates(self) -> tuple[float, ...]:
        return self.optimizer._current_rates()

    def _parameters(self) -> Sequence[Tensor]:
        return self.optimizer._parameters()

    @property
    def _loss_scale(self) -> LossScale | None:  # type: ignore[override]
        return self.optimizer._loss_scale

    def _launch(self, loss_scale: LossScale | None = None) -> None:
        self.optimizer._launch(loss_scale)

    def _bind(self, owner: Any) -> None:
        self.optimizer._bind(owner)
        self._model = weakref.ref(owner)
        if self._ddp is not None:
            self._sync()
            self._synced = None  # and again before training, as weights may be loaded meanwhile

    def _step_around(self, launch: Callable[..., _T], *arguments: Any) -> _T:
        result = self.optimizer._step_around(launch, *arguments)
        if self._ddp is not None:
            on_host(self._after_step)
        return result

    # The rest is only for several ranks.

    def _tensors(self) -> list[Tensor]:
        """The parameters and, if it has a model, the buffers."""
        model = None if self._model is None else self._model()
        if model is None and self._given is None and self._owner is None:
            return []
        owned = [] if model is None else model._cached_tree().tensors
        return list(dict.fromkeys([*owned, *self._parameters()]))

    def _managed_tensors(self) -> Collection[Tensor]:
        """The same, until its model has gone or has another optimizer."""
        model = None if self._model is None else self._model()
        if (self._model or self._owner) and getattr(model, "optimizer", None) is not self:
            return ()
        tree = None if model is None else model._cached_tree()
        if self._managed[0] is not tree or not self._managed[1]:
            self._managed = tree, set(self._tensors())
        return self._managed[1]

    def _current_buckets(self) -> Buckets:
        assert self._buckets is not None
        parameters = self._parameters()
        if observer() is not None:
            observer().watch(list(parameters))
        self._buckets.rebuild(parameters)
        return self._buckets

    def _sync(self) -> None:
        """Give every rank rank 0's weights, buffers, optimizer state and random state."""
        assert self._ddp is not None
        group, tensors = self._ddp.group, self._tensors()
        with unobserved():
            kind = {"the optimizer": self._title, "the compression": tuple(self._compression)}
            group.require_same("DistOpt", kind)
            named = {f"tensor {index}": value for index, value in enumerate(tensors)}
            replicas.broadcast_tensors(group, "DistOpt", named)
            state = self._named_state()
            replicas.broadcast_tensors(group, "DistOpt", state)
            self._steps, self._epoch = state["steps"].item(), state["epoch"].item()
            replicas.broadcast_rng_state(group, tensors)
        self._synced = list(map(id, self._parameters()))

    def _sync_if_changed(self) -> None:
        """For layers that have been built or replaced since."""
        if self._synced != list(map(id, self._parameters())):
            self._sync()

    def _before_batch(self, inputs: Any) -> None:
        """For a batch that the caller has cut, with `shard` or in another way."""
        if (ddp := self._ddp) is not None:
            self._sync_if_changed()
            sizes = (len(x) for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.ndim)
            ddp.shard.set_counts(ddp.group.check("train_on_batch", next(sizes, 1)), ddp.group.rank)

    def _after_step(self) -> None:
        self._sync_if_changed()
        count = self._step_count = self._step_count + 1
        if not count & (count - 1) or not count % _STEPS_BETWEEN_CHECKS:
            self._check_weights()

    def _check_weights(self) -> None:
        assert self._ddp is not None
        with unobserved():
            checksum = replicas.checksum(self._parameters())
        if not self._ddp.group.all_agree("the comparison of the weights", checksum):
            raise ValueError(
                "DistOpt: the ranks no longer have the same weights. After it is made, whatever "
                "changes the weights, the gradients or the optimizer must be done on every rank"
            )

    def _end_epoch(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Make the ranks hold the same, so that rank 0 can write all there is to know.

        Returns the sums of the ranks' residuals, of which each then keeps an equal part.
        """
        assert self._ddp is not None
        self._ddp.shard.set(0, 0)
        replicas.broadcast_tensors(self._ddp.group, "fit", buffers)
        self._check_weights()
        totals = {name: own.clone().contiguous() for name, own in self._residuals().items()}
        for total in totals.values():
            AllReduce(self._ddp.group, total).run("the residuals")
        self._split_residuals(totals)
        return totals

    def _split_residuals(self, totals: Mapping[str, Tensor]) -> None:
        assert self._ddp is not None
        for name, own in self._residuals().items():
            if name in totals and totals[name].shape == own.shape:
                own.set_value(totals[name].clone(own.device) / self._ddp.group.size)

    def _residuals(self) -> dict[str, Tensor]:
        """What compression has held back on this rank, by the parameter's position."""
        found = self._current_buckets().residuals()
        return {str(index): found[p] for index, p in enumerate(self._parameters()) if p in found}
