"""The Model class: compile, fit, evaluate, predict and save."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cysinga import autograd, tensor
from cysinga._distributed.shards import count_of
from cysinga._engine import parallel
from cysinga._engine.autocast import autocast, checked_name
from cysinga._engine.observer import running_as
from cysinga._engine.pytree import tree_map
from cysinga._graph.replayer import Replayer, WarnOnce
from cysinga._model import fileformat
from cysinga._model import mixed_precision as mixed
from cysinga._model.class_names import ClassNames
from cysinga._model.frames import from_frame
from cysinga._model.history import History
from cysinga._model.objective import Criterion, Means, Metrics, Objective, Totals
from cysinga._model.outputs import as_arrays, concatenated
from cysinga._model.report import Report, report_on
from cysinga._model.sample_weights import ClassWeight, weighted
from cysinga._model.scores import BY_CLASS, ScoreKind, kind_trained_by
from cysinga._model.state import TrainState
from cysinga._model.summary import layer_rows, output_shapes
from cysinga._model.trainer import Trainer
from cysinga._utils import validate
from cysinga._utils.hints import with_hints
from cysinga._utils.tables import html_table, text_table
from cysinga.callback import Callback
from cysinga.data._encodings import Vocabulary
from cysinga.data._frames import is_frame
from cysinga.data._paths import warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._samples import Samples, as_batch, one_batch
from cysinga.data._streams import BatchSource, input_source, labelled_source, with_validation
from cysinga.data._tokenizer import Tokenizer
from cysinga.device import Device
from cysinga.layer import Layer, Parameter
from cysinga.layer._mode import ModeSwitch, is_mode_held
from cysinga.layer._tree import TreeCache, walk
from cysinga.loss import NLL, BinaryCrossEntropy, BinaryCrossEntropyWithLogits
from cysinga.opt import DistOpt, Optimizer
from cysinga.tensor import Tensor

_OF_TEXT = Vocabulary, Tokenizer  # the ids that they have made pass as they are


class Model(Layer):
    """A layer that can train itself. Subclass it and write `forward`.

    It has the methods of `layer.Layer` too, such as `build`, `state_dict` and `to_device`.

    Inputs are an array, a Tensor or a lazy source such as an HDF5 dataset, with one row per sample.
    A tuple of them becomes the positional arguments of `forward`, and a dict its keyword arguments.
    Only a batch at a time is read, converted and sent to the device. An iterable of (x, y) batches
    can stand for both inputs and targets. The columns of a DataFrame are found by name, and `y`
    may then name one.

    Attributes:
        preprocessing: Applied to the input whenever the model is called, and saved with it.
        use_graph: Whether steps are recorded and replayed. None, the default, does so if all the
            code that they run is the library's.

    Example:
        >>> class MLP(cs.Model):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.hidden, self.out = layer.Linear(8), layer.Linear(3)
        ...
        ...     def forward(self, x):
        ...         return self.out(functional.relu(self.hidden(x)))
        >>> MLP().predict(np.ones((5, 4), np.float32)).shape
        (5, 3)
    """

    # Apart from the attributes, which the recordings hold on to: that would be a cycle.
    __slots__ = ("_replayers", "_warn_once")

    preprocessing: Preprocessing | None = None
    use_graph: bool | None = None
    _class_names: ClassNames | None = None
    _column_names: list[str] | None = None  # of a DataFrame of numbers that it was fitted to
    _optimizer: Optimizer | None = None
    _objective: Objective | None = None
    _tree_cache: TreeCache | None = None
    _warn_once: WarnOnce
    _replayers: dict[object, Replayer]
    _unwatched = ("_tree_cache", "_class_names", "_column_names", "_optimizer", "_objective")

    def __new__(cls, *_: Any, **__: Any) -> Self:
        model = super().__new__(cls)
        model._replayers, model._warn_once = {}, WarnOnce(cls.__name__)
        vars(model)["_tree_cache"] = None  # a new attribute would outdate the first recording
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_tree_cache"}

    def __copy__(self) -> Self:
        """The optimizer stays behind, since it would go on training the original's layers."""
        clone = type(self).__new__(type(self))
        vars(clone).update(self.__getstate__(), _optimizer=None)
        return clone

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "preprocessing" and isinstance(value, Layer):
            raise TypeError(
                f"{self._title}: preprocessing is applied before forward and is not trained, so it "
                "cannot be a layer; use another name"
            )
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # which is to see the signature that Layer gives it

        def __call__(self, /, *inputs, **named):
            if is_mode_held():
                return self._preprocess_and_call(inputs, named)
            with ModeSwitch(self, None, is_call=True):
                return self._preprocess_and_call(inputs, named)

    def _preprocess_and_call(self, inputs: Any, named: Any) -> Any:
        if self.preprocessing is not None and type(self.preprocessing) not in _OF_TEXT:
            if len(inputs) + len(named) != 1:
                raise ValueError(
                    f"{self._title}: preprocessing is for one input, not {len(inputs) + len(named)}"
                )
            with running_as(self.preprocessing):
                inputs, named = tree_map(self.preprocessing, (inputs, named), data=True)
        return self._in_target_units(super().__call__(*inputs, **named))

    def _in_target_units(self, outputs: Any) -> Any:
        if self.preprocessing is None or (scaling := self._target_scaling()) is None:
            return outputs
        outputs = mixed.in_float32(outputs)
        with running_as(scaling):
            return scaling._in_target_units(outputs)

    def _unquantized(self) -> list[Layer]:
        """The layers that `quantize` leaves as they are."""
        return []

    def _example(self, example: Any) -> Any:
        """The arrays that an export is traced on."""
        return example

    @property
    def _expects(self) -> Preprocessing | None:
        """What to read files by. That of an imported model is applied within its graph."""
        return self.preprocessing

    @property
    def class_names(self) -> Sequence[str] | None:
        """The name of each output, saved with the model.

        They are dropped, with a warning, if the layer that gives those outputs is replaced.
        """
        return None if self._class_names is None else self._class_names.of(self)

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self._class_names = ClassNames(names, self)

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that `fit` uses, as given to `compile` or assigned."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        self._use(optimizer, self._objective)

    def _use(self, optimizer: Optimizer | None, objective: Objective | None) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"compile: expected an optimizer such as opt.SGD(), not {optimizer!r}")
        mixed_precision = None if objective is None else objective.mixed_precision
        mixed.require_compatible(optimizer, mixed_precision)
        if optimizer is not None:
            optimizer._bind(self)
            mixed.set_loss_scale(optimizer, mixed_precision)
        self._optimizer, self._objective = optimizer, objective

    def compile(
        self,
        optimizer: Optimizer | None,
        loss: Criterion,
        metrics: Metrics = None,
        *,
        mixed_precision: Any = None,
    ) -> Self:
        """Choose the optimizer, the loss and the metrics. It runs nothing, and returns the model.

        Args:
            optimizer: One made without parameters trains all of the model's. None is enough
                for `evaluate`.
            loss: A function of (outputs, targets) that gives the batch's mean, or one value per
                sample.
            metrics: Functions of the same kind: one, a list, or a dict by name.
            mixed_precision: "bfloat16" or "float16", to train with activations of that dtype
                where they would be float32. The weights, `evaluate` and `predict` do not change.

        Example:
            >>> net = cs.FeedForwardNet([layer.Linear(3)])
            >>> net = net.compile(opt.Adam(lr=0.01), loss.SoftmaxCrossEntropy(), metric.Accuracy())
            >>> net.optimizer.lr
            0.01
        """
        objective = Objective(loss, metrics)
        objective.mixed_precision = checked_name("compile: mixed_precision", mixed_precision)
        self._use(optimizer, objective)
        return self

    @with_hints
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 32,
        validation: Any = None,
        shuffle: bool = True,
        sample_weight: Any = None,
        class_weight: ClassWeight = None,
        callbacks: Callback | Iterable[Callback] | None = (),
        checkpoint: str | os.PathLike[str] | None = None,
        resume: bool = False,
        verbose: bool = True,
    ) -> History:
        """Train for `epochs` more passes over the samples, each of which is used once per pass.

        Args:
            x: The inputs, of shape (samples, ...) or, without `y`, an iterable of (x, y) batches.
                Those are used as they come, whatever `batch_size` and `shuffle` say.
            y: The targets, of shape (samples, ...), as the loss takes them.
            epochs: The number of passes.
            batch_size: The samples in each step, on all ranks. The last batch may have fewer.
            validation: An (x, y) pair or batches to evaluate after each epoch, or the fraction of
                the samples to hold out for that. They are scattered, and the same on every call.
            shuffle: Whether to take the samples in a new order each epoch.
            sample_weight: How much each sample counts in the loss. Only their ratios matter.
            class_weight: The same for each class: a list, a dict by index or name, or "balanced"
                to have all the classes count alike.
            callbacks: From `cysinga.callback`. They are called in order.
            checkpoint: A file with all that is needed to carry on. It is written after each epoch,
                every five minutes within one, and before Ctrl-C or SIGTERM takes effect.
            resume: Whether to carry on from that file, if it exists. The epochs in it count
                towards `epochs`, and are in the history.
            verbose: Whether to print a line per epoch, with a progress bar on a terminal.

        Returns:
            A dict per epoch, of `epoch` (how many are complete), `lr` (at its first step), the
            means of `loss` and each metric, the same with ``val_`` in front, and `seconds`.

        Raises:
            ValueError: If the loss or a weight becomes NaN or infinite, or the run to resume had
                other settings or data.
            FileExistsError: If the checkpoint exists, and is not to be resumed.

        Example:
            >>> x = np.linspace(-1, 1, 40, dtype=np.float32).reshape(40, 1)
            >>> net = cs.FeedForwardNet([layer.Linear(1)]).compile(opt.SGD(lr=0.2), loss.MSE())
            >>> history = net.fit(x, 3 * x, epochs=20, batch_size=8, validation=0.2, verbose=False)
            >>> list(history[-1])
            ['epoch', 'lr', 'loss', 'val_loss', 'seconds']
            >>> round(net[0].weight.item(), 2)
            3.0
        """
        optimizer, objective = self._require_trainable("fit")
        epochs = validate.integer("fit", "epochs", epochs, minimum=0)
        if validate.flag("fit", "resume", resume) and checkpoint is None:
            raise ValueError("fit: resume needs the path of a checkpoint")
        x, y = from_frame(self, "fit", x, y, labelled=True)
        if is_frame(validation):
            validation = validation, None
        if (
            isinstance(validation, tuple | list)
            and len(validation) == 2
            and is_frame(validation[0])
        ):
            validation = from_frame(self, "fit: validation", *validation, labelled=True)
        y = weighted(y, sample_weight, class_weight, self.class_names)
        training, held_out = with_validation(labelled_source("fit", x, y), validation)
        batch_size = validate.integer("fit", "batch_size", batch_size)
        callbacks = () if callbacks is None else callbacks
        listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        state = TrainState(
            self, optimizer, objective, training, held_out, batch_size, bool(shuffle), listed
        )
        self._before_fit(state)
        return Trainer(state, verbose=verbose).fit(epochs, checkpoint, resume)

    def _before_fit(self, state: TrainState) -> None:
        """For a model that adds to how it is trained."""

    def train_on_batch(self, x: Any, y: Any) -> tuple[Tensor, Any]:
        """Take one optimizer step on one batch, in training mode.

        Args:
            x: The inputs, of shape (batch, ...). With `opt.DistOpt`, they are this rank's shard.
            y: The targets, of shape (batch, ...).

        Returns:
            The batch's loss and its metric before the step, as Tensors on the device. With a
            list or dict of metrics the second is a tuple, and with none it is None.

        Example:
            >>> x, y = np.zeros((4, 2), np.float32), np.ones((4, 1), np.float32)
            >>> net = cs.FeedForwardNet([layer.Linear(1, bias_spec={"initializer": "constant"})])
            >>> net = net.compile(opt.SGD(lr=0.25), loss.MSE())
            >>> [net.train_on_batch(x, y)[0].item() for _ in range(3)]
            [1.0, 0.25, 0.0625]
        """
        optimizer, objective = self._require_trainable("train_on_batch")
        tree = self._cached_tree()
        device = tree.tensors[0].device if tree.tensors else self._input_device()
        inputs, targets = as_batch(x, device), as_batch(y, device)
        if isinstance(targets, Tensor) and not targets.size:
            raise ValueError("train_on_batch: there are no samples")
        with self._mode(training=True):
            if parallel.active is not None and isinstance(optimizer, DistOpt):
                optimizer._before_batch(inputs)
            means = self._train_batch(optimizer, objective, inputs, targets)
        return means[0], objective.as_given(means)

    @with_hints
    def evaluate(self, x: Any, y: Any = None, *, batch_size: int = 128) -> dict[str, float]:
        """The means of the loss and the metrics over every sample, in evaluation mode.

        Args:
            x: The inputs, of shape (samples, ...) or, without `y`, an iterable of (x, y) batches.
            y: The targets, of shape (samples, ...).
            batch_size: How many samples to run at a time.

        Returns:
            A dict of `loss` and of each metric by its name.

        Example:
            >>> net = cs.FeedForwardNet([layer.ReLU()]).compile(None, loss.MSE(), metric.MAE())
            >>> net.evaluate(np.float32([[-1], [3]]), np.float32([[0], [1]]))
            {'loss': 2.0, 'mae': 1.0}
        """
        batch_size = validate.integer("evaluate", "batch_size", batch_size)
        x, y = from_frame(self, "evaluate", x, y, labelled=True)
        return self._evaluate(labelled_source("evaluate", x, y), batch_size)

    def report(self, x: Any, y: Any = None, *, batch_size: int = 128) -> Report:
        """Scores that one mean would hide: each class's, and those of always guessing the same.

        The arguments are those of `evaluate`, with one class or one row of numbers for each sample.
        A class that the model never gets right gives a `data.DataWarning`.

        Example:
            >>> net = cs.FeedForwardNet([layer.Identity()]).compile(None, loss.MSE())
            >>> net.report(np.float32([[1], [2], [4]]), np.float32([[1], [2], [3]]))
                   model  always the mean
            mae   0.3333           0.6667
            rmse  0.5774           0.8165
            r2    0.5000           0.0000
        """
        x, y = from_frame(self, "report", x, y, labelled=True)
        if y is None:
            raise TypeError("report: give y too")
        found = report_on(self, self.predict(x, batch_size=batch_size), np.asarray(y))
        if problem := found._warning('class_weight="balanced"'):
            warn(f"report: {problem}")
        return found

    def _classifies(self) -> bool:
        criterion = self._objective and self._objective.loss
        is_binary = isinstance(criterion, BinaryCrossEntropy | BinaryCrossEntropyWithLogits)
        return bool(self.class_names) or is_binary or isinstance(criterion, (*BY_CLASS, NLL))

    def predict(self, x: Any, *, batch_size: int = 128) -> Any:
        """The raw outputs in evaluation mode, without gradients.

        Args:
            x: The inputs, of shape (samples, ...). An iterable may give batches of inputs, or
                (x, y) pairs whose y is ignored.
            batch_size: How many samples to run at a time.

        Returns:
            A NumPy array of shape (samples, ...), or a tuple or dict of them as `forward` gives.

        Example:
            >>> net = cs.FeedForwardNet([layer.Linear(3), layer.Softmax()])
            >>> probabilities = net.predict(np.ones((200, 4), np.float32))
            >>> probabilities.shape, np.allclose(probabilities.sum(axis=1), 1)
            ((200, 3), True)
        """
        return self._outputs("predict", Model._predict_step, x, batch_size)

    def _outputs(self, caller: str, step: Callable[..., Any], x: Any, batch_size: int) -> Any:
        batch_size = validate.integer(caller, "batch_size", batch_size)
        device = self._input_device()
        with self._mode(training=False) as mode, autograd.no_grad():
            if (inputs := one_batch(x, batch_size, device)) is not None:
                return as_arrays(self._run(step, inputs), len(inputs))
            source = input_source(caller, from_frame(self, caller, x, labelled=False)[0])
            with closing(source.batches(batch_size, device)) as batches:
                parts = ((n, as_arrays(self._run(step, *x), n)) for n, x in mode.between(batches))
                return concatenated(parts, len(source) if isinstance(source, Samples) else None)

    def summary(
        self, input_shape: Sequence[int | None] | None = None, dtype: Any = tensor.float32
    ) -> None:
        """Print the layers, with their parameters' shapes and counts.

        Given the arguments of `build`, it builds the model and lists each output's shape too.

        Example:
            >>> cs.FeedForwardNet([layer.Linear(8), layer.ReLU(), layer.Linear(3)]).summary((1, 4))
            layer  type    output  weights      parameters
            0      Linear  (1, 8)  (8, 4) (8,)          40
            1      ReLU    (1, 8)                        0
            2      Linear  (1, 3)  (3, 8) (3,)          27
            67 parameters, 67 trainable, 268 bytes
        """
        with self._mode():
            outputs = {} if input_shape is None else output_shapes(self, input_shape, dtype)
            self._require_built("summary")
            rows, totals = layer_rows(self, outputs)
            print(text_table(rows, [len(rows[0]) - 1]), totals, sep="\n")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for `cysinga.load`. It appears whole or not at all.

        It holds the weights, the architecture, the preprocessing, the class names, and the loss
        and metrics if they are the library's, but not the optimizer. With `opt.DistOpt`, only
        rank 0 writes.

        Args:
            path: The file to write or replace.

        Raises:
            ValueError: If a layer's input size is not known yet; see `build`.

        Example:
            >>> net = cs.FeedForwardNet([layer.Linear(4, 2)])
            >>> net.class_names = ["cat", "dog"]
            >>> net.save("pets.safetensors")
            >>> cs.load("pets.safetensors").class_names
            ['cat', 'dog']
        """
        if str(path).lower().endswith(".onnx"):
            warn(f"save: {path} will be a safetensors file; cysinga.onnx.export writes ONNX")
        with self._mode():
            contents = self._named_tensors("save"), self._description()
            if parallel.active is None or parallel.active.group.rank == 0:
                fileformat.write(path, *contents)

    def _repr_html_(self) -> str | None:
        if not all(layer._built for layer in self._layers()):
            return None
        rows, totals = layer_rows(self, {})
        return f"{html_table(rows)}<p>{type(self).__name__}: {totals}</p>"

    def _named_members(self) -> list[tuple[str, Any]]:
        """The model itself, whose name is empty, and every layer and tensor below it."""
        return [("", self), *walk(self)]

    def _named_tensors(self, caller: str) -> dict[str, Tensor]:
        """The state dict, without copying."""
        self._require_built(caller)
        if type(self).state_dict is not Layer.state_dict:
            return self.state_dict()
        return {name: member for name, member in walk(self) if isinstance(member, Tensor)}

    def _description(self) -> dict[str, Any]:
        found = fileformat.describe(self, self.preprocessing, self.class_names, self._objective)
        return found | ({"column_names": self._column_names} if self._column_names else {})

    def _score_kind(self) -> ScoreKind | None:
        """What its outputs stand for if it is a classifier, where that is known."""
        return None if self._objective is None else kind_trained_by(self._objective.loss)

    # The three steps take Tensors and give Tensors. Once the layers are built, they do nothing
    # but launch kernels.

    def _train_step(self, optimizer: Optimizer, objective: Objective, x: Any, y: Any) -> Means:
        for parameter in self._live_parameters():
            parameter.grad = None
        if optimizer._given is not None:
            optimizer._require_current(self)
            optimizer.zero_grad()
        ddp = optimizer._ddp if isinstance(optimizer, DistOpt) else None
        if ddp is None:
            means = self._evaluate_step(objective, x, y, objective.mixed_precision)
        else:
            ddp.has_rebalanced = False
            with parallel.rng(per_rank=True):
                means = self._evaluate_step(objective, x, y, objective.mixed_precision)
            weight = objective.loss_weight(means, 0)
            if isinstance(weight, Tensor) and not ddp.has_rebalanced:  # as the library's losses do
                means[0] = ddp.rebalanced(means[0], weight)
        if not means[0].requires_grad or not optimizer._parameters():
            raise ValueError(
                f"{self._title}: the loss depends on no parameter that can be trained; they may "
                "all be frozen or be made inside forward, or no_grad may be in force"
            )
        scale = optimizer._loss_scale
        (means[0] if scale is None else means[0] * scale.on(means[0].device)).backward()
        if scale is not None and optimizer._given is not None:
            own = set(optimizer._given)
            scale.divide([p.grad for p in self._live_parameters() if p not in own])
        optimizer._launch(scale)
        means[0] = means[0].detach()
        return means

    def _evaluate_step(
        self, objective: Objective, x: Any, y: Any, mixed_precision: str | None = None
    ) -> Means:
        if mixed_precision is None:
            outputs, y = self._outputs_for_loss(x, y)
        else:
            with autocast(mixed_precision):
                outputs, y = self._outputs_for_loss(x, y)
                outputs = mixed.in_float32(outputs)
        return objective.compute(outputs, y, self._target_scaling())

    def _outputs_for_loss(self, x: Any, y: Any) -> tuple[Any, Any]:
        return self._predict_step(x), y

    def _target_scaling(self) -> Preprocessing | None:
        scaling = self.preprocessing
        return scaling if isinstance(scaling, Preprocessing) and scaling._scales_targets else None

    def _predict_step(self, inputs: Any) -> Any:
        for layer in self._cached_tree().layers:
            layer._check_batching()
        if isinstance(inputs, Tensor):
            return self(inputs)
        return self(**inputs) if isinstance(inputs, Mapping) else self(*inputs)

    def _run(self, step: Callable[..., Any], *arguments: Any) -> Any:
        use_graph = self.use_graph
        if use_graph is not None and not use_graph:
            return step(self, *arguments)
        replayer = self._replayers.get((step, use_graph))
        if replayer is None:
            origin, warn_once = (type(self).forward, self._warn_once) if use_graph else (None, None)
            replayer = self._replayers[step, use_graph] = Replayer(step, origin, warn_once)
        return replayer(self, *arguments)

    def _train_batch(self, optimizer: Optimizer, objective: Objective, x: Any, y: Any) -> Means:
        run: Callable[..., Means] = self._run
        return optimizer._step_around(run, Model._train_step, optimizer, objective, x, y)

    def _evaluate(self, source: BatchSource, size: int, group: Any = None) -> dict[str, float]:
        if self._objective is None:
            raise ValueError("evaluate: the model has no loss yet; call compile first")
        totals = Totals(self._objective)
        batches = source.batches(size, self._input_device(), group)
        with self._mode(training=False) as mode, autograd.no_grad(), closing(batches):
            for total, batch in mode.between(batches):
                if count := total if group is None else count_of(total, group.rank, group.size):
                    totals.add(self._run(Model._evaluate_step, self._objective, *batch), count)
        return totals.global_means(group)

    def _require_trainable(self, caller: str) -> tuple[Optimizer, Objective]:
        if self._optimizer is None or self._objective is None:
            raise ValueError(f"{caller}: the model has no optimizer yet; call compile first")
        return self._optimizer, self._objective

    def _cached_tree(self) -> TreeCache:
        tree = self._tree_cache
        if tree is None or not tree.is_current():
            tree = vars(self)["_tree_cache"] = TreeCache(self)  # assigning would count as an edit
        return tree

    def _live_parameters(self) -> list[Parameter]:
        """The parameters that exist by now. It is the same list until the model changes."""
        return self._cached_tree().parameters

    def _follow(self, device: Device) -> None:
        super()._follow(device)
        if self._optimizer is not None:
            self._optimizer._follow_parameters()
        if isinstance(self.preprocessing, Preprocessing):
            self.preprocessing._follow(device)
