"""What a user does with each saved thing, through the public API alone.

`write_fixtures.py` notes what these functions give for the originals, and the tests compare what
they give for the loaded copies. So add to this file, but do not change what it computes.
"""

import contextlib
import functools
import inspect
import io
import json
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

import cysinga as cs
from cysinga import autograd, callback, data, functional, layer, loss, opt, tensor

EPOCHS = 4
MOST_NOTED = 400  # values of one array; of a larger one, evenly spaced samples


def numbers(*shape, seed=0):
    """RandomState's stream is frozen, which a checkpoint's checksum of the data needs."""
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def labels(*shape, below=3):
    return np.random.RandomState(1).randint(0, below, shape).astype(np.int64)


def plain(value):
    """As JSON holds it."""
    if isinstance(value, tensor.Tensor):
        value = tensor.to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        values = value.ravel()[:: value.size // MOST_NOTED + 1].tolist()
        if value.dtype in (np.float16, np.float32):
            values = [float(f"{each:.7g}") for each in values]
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": values}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if key != "seconds"}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value


def public(name):
    return functools.reduce(getattr, name.split("."), cs)


def public_members(module=cs, prefix=""):
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            yield from public_members(member, f"{prefix}{name}.")
        else:
            yield prefix + name, member


@functools.cache
def public_classes():
    return {it: name for name, it in public_members() if inspect.isclass(it)}


def kind(thing):
    """The nearest public class. A stale twin of that class does not count."""
    known = public_classes()
    return next((known[base] for base in type(thing).__mro__ if base in known), None)


def attributes(thing, names):
    return plain({name: getattr(thing, name) for name in names.split() if hasattr(thing, name)})


class OwnLayer(layer.Layer):
    def __init__(self):
        super().__init__()
        self.gain, self.activation = layer.Parameter(tensor.from_numpy(numbers(1)) / 2), tensor.relu

    def forward(self, x):
        return self.activation(x) * self.gain


class OwnModel(cs.Model):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = [layer.Linear(4), OwnLayer()], layer.Linear(2)

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


class OwnCallback(callback.Callback):
    def on_fit_start(self, model):
        self.batches, self.total = 0, tensor.zeros(())

    def on_batch_end(self, model, loss):
        self.batches, self.total = self.batches + 1, self.total + loss.detach()

    def on_epoch_end(self, model, history):
        history[-1] |= {"batches": self.batches, "total": self.total.item()}

    def state_dict(self):
        return {"batches": self.batches, "total": self.total}

    def load_state_dict(self, state):
        self.batches, self.total = state["batches"], state["total"]


class Interrupt(callback.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, model, history):
        if len(history) == self.epoch:
            raise KeyboardInterrupt


def use(group, arguments):
    """What the function `use_GROUP` gives."""
    cs.seed(0)
    found = globals()[f"use_{group}"](*arguments)
    return {"kind": kind(arguments[0]), "found": plain(found)}


def use_tensor(t):
    found = attributes(t, "requires_grad grad lr_mult decay_mult")
    if isinstance(t, layer.Parameter):
        found["spec"] = {key: kind(value) for key, value in t.spec.items()}
    if t.requires_grad:
        (t * t).sum().backward()
    return found, t, t.grad, t.as_type("float32") + 1, t.device is cs.device.get_default_device()


def use_device(device):
    return device is cs.device.get_default_device(), tensor.ones((2,), device=device)


def use_layer(module, *inputs):
    found = attributes(module, "name training frozen")
    inputs = [tensor.from_numpy(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    outputs = module(*inputs)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    first.backward(tensor.from_numpy(numbers(*first.shape)))
    found |= {"outputs": outputs, "grads": [t.grad for t in [*inputs, *module.parameters()]]}
    found |= {"state": module.state_dict(), "config": module.to_config()}
    return found, module.eval()(*inputs)


def use_every_layer(net):
    return {"config": net.to_config(), "state": net.state_dict()}


def use_measure(measure, outputs, targets):
    """Through a model, since some metrics are not means over the batches."""
    net = cs.FeedForwardNet([layer.Identity()])
    if kind(measure).startswith("loss."):
        net.compile(opt.SGD(), measure, [])
    else:
        net.compile(opt.SGD(), lambda outputs, _: outputs.mean(), [measure])
    return measure.name, net.evaluate(outputs, targets, batch_size=4)


def use_optimizer(optimizer, parameters):
    before = plain(optimizer.state_dict())
    for _ in range(3):
        optimizer.zero_grad()
        sum(((p - 0.5) ** 2).sum() for p in parameters).backward()
        optimizer.step()
    # A DistOpt that is alone shows its compression nowhere else.
    compression = re.findall(r"(?:float16|top_k|threshold)=[\w.]+", repr(optimizer))
    return before, parameters, optimizer.state_dict(), optimizer.steps, optimizer.epoch, compression


def use_setting(value, role):
    """A schedule, a regularizer or a constraint, as that argument of SGD or of its parameter."""
    spec = {role: value} if role == "regularizer" else {}
    weight = layer.Parameter(tensor.from_numpy(numbers(4)), **spec)
    optimizer, path = opt.SGD([weight], **{"lr": 0.1} | ({} if spec else {role: value})), []
    for epoch in range(3):
        optimizer.epoch = epoch
        path.append(plain(use_optimizer(optimizer, [weight])[1]))
    return path


def use_initializer(initializer):
    return initializer(tensor.zeros((3, 4)))


def use_callback(watcher):
    found = attributes(watcher, "monitor mode patience min_delta best best_epoch weights")
    return found, plain(watcher.state_dict()), fit_with(watcher), watcher.state_dict()


def fit_with(watcher):
    net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(lr=0.1), loss.MSE())
    x, y = numbers(8, 3), numbers(8, 2, seed=1)
    history = net.fit(x, y, epochs=EPOCHS, validation=(x, -y), callbacks=[watcher], verbose=False)
    return history, net.state_dict()


def describe(preprocessing):
    names = "resize crop channels mean scale target_mean target_scale"
    names += " names categories fill target tokens unit"
    return kind(preprocessing), attributes(preprocessing, names)


def use_preprocessing(preprocessing, x):
    found = [describe(preprocessing), describe(preprocessing.replace())]
    if isinstance(preprocessing, data.Vocabulary):
        found += [text := preprocessing.decode(x), preprocessing.encode(text)]
    return found, preprocessing(tensor.from_numpy(x))


def use_dataset(dataset):
    halves = dataset.split(0.5)
    parts = dataset.train, dataset.test, dataset.validation, halves.train, halves.test
    arrays = [part and list(map(np.asarray, part)) for part in parts]
    learnt = describe(dataset.preprocessing), describe(halves.preprocessing)
    return arrays, dataset.class_names, learnt


def use_batches(batches):
    return len(batches), list(batches)


def use_history(history):
    return history, [sorted(record) for record in history]


def use_error(error):
    return error.args


def use_predictor(model, x):
    found = attributes(model, "name class_names input_names output_names")
    found |= {"preprocessing": describe(model.preprocessing), "output": model.predict(x)}
    return found, [name for name, _ in model.named_parameters()]


def use_model(model, x, y):
    """One that still has its optimizer."""
    found = plain([use_predictor(model, x), model.state_dict(), model.evaluate(x, y)])
    history = model.fit(x, y, epochs=2, batch_size=4, verbose=False)
    return found, history, model.state_dict(), model.optimizer.state_dict(), model.predict(x)


def use_file(model, x, y):
    """A loaded model has no optimizer, and only sometimes a loss."""
    found = [plain(use_predictor(model, x)), plain(model.state_dict())]
    with contextlib.suppress(RuntimeError, ValueError):
        found.append(model.evaluate(x, y))
    model.compile(
        opt.SGD(lr=0.01), loss.L1() if y.dtype.kind == "f" else loss.SoftmaxCrossEntropy()
    )
    model.fit(x, y, batch_size=4, verbose=False)
    return found, model.state_dict()


def use_training_loop(net, optimizer):
    x = tensor.from_numpy(numbers(4, 3))
    optimizer.zero_grad()
    (net(x) ** 2).mean().backward()
    optimizer.step()
    with autograd.no_grad():
        return net(x), net.state_dict(), optimizer.state_dict()


def image_net():
    layers = [layer.Conv2d(3, 3, bias=False), layer.BatchNorm2d(), layer.Tanh(), layer.AvgPool2d(2)]
    return cs.FeedForwardNet([*layers, layer.Flatten(), layer.Dropout(0.2), layer.Linear(3)])


def adam_with_callbacks():
    net = image_net()
    net.preprocessing, net.class_names = cs.Preprocessing(mean=0.1, scale=2), ["a", "b", "c"]
    adam = opt.Adam(lr=opt.Cosine(0.05, steps=12, warmup=2), constraint=opt.ClipGlobalNorm(1))
    net.compile(adam, loss.SoftmaxCrossEntropy(label_smoothing=0.1), [cs.metric.Accuracy()])
    x, y = numbers(12, 1, 6, 6), labels(12)
    # These labels are wrong, so the best epoch is one that only the checkpoint remembers.
    options = {"validation": (x, (y + 1) % 3), "batch_size": 4}
    watchers = [callback.KeepBest(), callback.EarlyStopping(patience=2)]
    return net, (x, y), options, watchers


def augmented_batches():
    net, cycle = image_net(), opt.OneCycle(0.1, steps=12)
    sgd = opt.SGD(lr=cycle, momentum=cycle.momentum(), nesterov=True, weight_decay=0.01)
    net.compile(sgd, loss.SoftmaxCrossEntropy())
    source = data.Batches(numbers(12, 1, 6, 6), labels(12), 4, pad_crop=1, flip=True, cutout=2)
    return net, (source,), {}, []


def own_code():
    net = OwnModel().compile(opt.RMSProp(lr=lambda epoch: 0.02 / (epoch + 1)), functional.mse_loss)
    return net, (numbers(12, 3), numbers(12, 2, seed=1)), {"batch_size": 4}, [OwnCallback()]


def two_ranks():
    net = cs.FeedForwardNet([layer.Linear(5), layer.Tanh(), layer.Linear(2)]).build((1, 3))
    outsider = layer.Parameter(tensor.from_numpy(np.ones(2, np.float32)))
    sgd = opt.SGD([*net.parameters(), outsider], lr=opt.Step(0.1, 0.5, epochs=1), momentum=0.9)
    net.compile(opt.DistOpt(sgd, top_k=0.3), lambda out, y: functional.mse_loss(out * outsider, y))
    return net, (numbers(12, 3), numbers(12, 2, seed=1)), {"batch_size": 4}, []


CHECKPOINTS = {run.__name__: run for run in (adam_with_callbacks, augmented_batches, own_code)}


def train(run, path, *, seed=0, interrupt=None):
    """Resumes if `path` exists. Another `seed` shows that all that matters comes from the file."""
    cs.seed(seed)
    net, source, options, watchers = run()
    options |= {"epochs": EPOCHS, "checkpoint": path, "resume": True, "verbose": False}
    try:
        history = net.fit(*source, callbacks=[*watchers, Interrupt(interrupt)], **options)
    except KeyboardInterrupt:
        if interrupt is None:
            raise
        return None
    states = [each.state_dict() for each in (net, net.optimizer, *watchers)]
    return plain([history, states])


class _Console(io.StringIO):
    def __init__(self, cue):
        super().__init__()
        self.cue = cue

    def write(self, text):
        if self.cue and text.startswith(self.cue):
            raise KeyboardInterrupt
        return super().write(text)


def command(line, *, interrupt=None):
    """The output of ``python -m cysinga``, with Ctrl-C as that epoch ends, and no pictures."""
    console, status = _Console(interrupt and f"epoch {interrupt}/"), 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(console))
        stack.enter_context(mock.patch.object(sys, "argv", ["cysinga", *line.split()]))
        for name in ("matplotlib", "matplotlib.figure"):
            if name in sys.modules:
                stack.callback(sys.modules.__setitem__, name, sys.modules[name])
            else:
                stack.callback(sys.modules.pop, name)
            sys.modules[name] = None
        try:
            runpy.run_module("cysinga", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    assert status == (130 if interrupt else 0), line
    return console.getvalue()


def answers(model, source):
    """What the commands make of a model file, an ONNX file or a run's folder."""
    command(f"info {model}")
    found = [json.loads(command(f"evaluate {model} --data {source} --json"))]
    if source.endswith(".txt"):
        return [*found, command(f"predict {model} --prompt the --length 12 --temperature 0")]
    rows = command(f"predict {model} {source} --csv").replace("\\", "/").splitlines()
    return [*found, [[_number_or_text(cell) for cell in row.split(",")] for row in rows]]


def _number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def results(folder):
    weights = safetensors.numpy.load_file(Path(folder, "model.safetensors"))
    return plain([json.loads(Path(folder, "history.json").read_bytes()), weights])


if __name__ == "__main__":  # on each of two ranks
    path, seed, interrupt = sys.argv[1:]
    outcome = train(two_ranks, path, seed=int(seed), interrupt=int(interrupt) or None)
    if cs.distributed.rank() == 0:
        Path("outcome.json").write_text(json.dumps(outcome))
