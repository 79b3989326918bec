"""What every rank checks. Each trains beside the others, and alone for comparison."""

import contextlib
import copy
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ranks import run_checks

import cysinga as cs
from cysinga import callback, data, distributed, functional, graph, layer, loss, metric, opt, tensor
from cysinga._distributed import all_reduce, buckets, process_group

warnings.filterwarnings("error", "backward: shard|.* wrap it in")
warnings.filterwarnings("ignore", "fit: each rank trains")
warnings.simplefilter("error", graph.EagerWarning)
buckets.LEAST_BYTES = 64  # so that these small nets have several
GROUP, RANK, SIZE = process_group.current(), distributed.rank(), distributed.size()
RNG = np.random.default_rng(0)
X, IMAGES = RNG.normal(size=(45, 6)).astype("f4"), RNG.normal(3, 2, (45, 2, 6, 6)).astype("f4")
Y = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)


def mlp():
    return cs.FeedForwardNet([layer.Linear(16), layer.Tanh(), layer.Linear(8), layer.Linear(4)])


def normalized():
    first = [layer.Conv2d(4, 3, bias=False), layer.BatchNorm2d(), layer.ReLU(), layer.Flatten()]
    second = [layer.Linear(8), layer.Tanh(), layer.BatchNorm1d(affine=False), layer.Linear(4)]
    return cs.FeedForwardNet(first + second)


def weights(net):
    return {name: tensor.to_numpy(value) for name, value in net.state_dict().items()}


def assert_same_everywhere(value):
    first, *others = GROUP.all_gather("a test", value)
    for other in others:
        np.testing.assert_equal(other, first)


def assert_close(net, reference, tolerance=2e-5):
    assert_same_everywhere(weights(net))
    for name, expected in weights(reference).items():
        assert_allclose(weights(net)[name], expected, rtol=tolerance, atol=tolerance, err_msg=name)


def sgd(*parameters, **options):
    return opt.SGD(*parameters, lr=0.05, momentum=0.9, weight_decay=0.01, **options)


def compare_fit(make=mlp, source=lambda: (X, Y), optimizer=sgd, cost=None, graphed=None, **options):
    """Only rank 0 has the seed of the run that is alone."""
    nets, histories = [], []
    for wrap, seed in ((lambda it: it, 1), (opt.DistOpt, 1 + RANK)):
        cs.seed(seed)
        nets.append(net := make())
        net.use_graph = graphed
        net.compile(wrap(optimizer()), cost or loss.SoftmaxCrossEntropy(), metric.Accuracy())
        histories.append(
            net.fit(*source(), epochs=2, verbose=False, **{"batch_size": 11} | options)
        )
    assert_close(nets[1], nets[0])
    assert_same_everywhere(list(histories[1]))
    for alone, parallel in zip(*histories, strict=True):
        assert parallel == pytest.approx(alone | {"seconds": parallel["seconds"]}, abs=2e-5)


def check_uneven_shards_and_a_last_batch_of_one():
    compare_fit(validation=(X[:13], Y[:13]))
    compare_fit(graphed=False, validation=0.25, batch_size=4)


def check_every_optimizer_and_clipping():
    for kind in (opt.Adam, opt.AdamW, opt.RMSProp, opt.AdaGrad):
        compare_fit(optimizer=lambda kind=kind: kind(lr=opt.Cosine(0.01, steps=10)))
    for clip in (opt.ClipGlobalNorm(0.1), opt.ClipNorm(0.1), opt.ClipValue(0.01)):
        compare_fit(optimizer=lambda clip=clip: sgd(constraint=clip))


def check_weighted_losses():
    compare_fit(cost=loss.SoftmaxCrossEntropy(weight=[1, 5, 0, 0.5], ignore_index=0), batch_size=4)

    def own(outputs, targets):
        each = functional.softmax_cross_entropy(outputs, targets, reduction="none")
        weight = targets.as_type("float32") + 1
        return (each * weight).sum() / weight.sum(), weight.sum()

    compare_fit(cost=own, graphed=True)


def check_batch_norm_uses_the_whole_batch():
    gentle = lambda: opt.SGD(lr=0.002)  # noqa: E731
    compare_fit(normalized, lambda: (IMAGES, Y), gentle)  # the last batch has one sample
    compare_fit(normalized, lambda: (IMAGES[:13], Y[:13]), gentle, graphed=False)  # and here two
    cost = loss.SoftmaxCrossEntropy(ignore_index=1)
    compare_fit(normalized, lambda: (IMAGES, Y), gentle, cost, batch_size=14)


class Lazy:
    shape, dtype, rows_read = X.shape, X.dtype, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, rows):
        self.rows_read += len(X[rows])
        return X[rows]


def check_sources():
    lazy = []
    compare_fit(source=lambda: (lazy.append(Lazy()) or lazy[-1], Y))
    assert lazy[1].rows_read < 0.8 * lazy[0].rows_read
    listed = [(X[start : start + 11], Y[start : start + 11]) for start in range(0, 45, 11)]
    compare_fit(source=lambda: (listed,), validation=listed[3:])
    flat = lambda: cs.FeedForwardNet([layer.Flatten(), layer.Linear(4)])  # noqa: E731
    compare_fit(flat, lambda: (data.Batches(IMAGES / 8, Y, 11, pad_crop=1, flip=True),))


class Odd(cs.Model):
    """It has parameters that are shared, frozen, unused, and built late."""

    def __init__(self):
        super().__init__()
        self.shared, self.frozen = layer.Linear(6, 6), layer.Linear(6, 6).freeze()
        self.unused, self.late = layer.Linear(6, 6), layer.Linear(4)

    def forward(self, x):
        return self.late(self.shared(self.frozen(self.shared(x)).tanh()))


def check_odd_parameters():
    compare_fit(Odd, graphed=True)
    compare_fit(Odd)


def built_pair(make=mlp, shape=(1, 6)):
    cs.seed(2)
    alone = make().build(shape)
    cs.seed(2 + RANK)
    net = make().build(shape)
    return (alone, sgd(alone.parameters()), lambda *batch: batch), (
        net,
        opt.DistOpt(sgd(net.parameters())),
        distributed.shard,
    )


def check_a_loop_that_accumulates():
    class_weights = tensor.from_numpy(np.array([1, 5, 0.2, 0.5], "f4"))
    for make, inputs, wrap in ((mlp, X, lambda it: it), (normalized, IMAGES, graph.replay)):
        pair = built_pair(make, (1, *inputs.shape[1:]))
        for net, optimizer, cut in pair:
            optimizer.lr = 0.002

            @wrap
            def step(x, y, net=net, optimizer=optimizer, cut=cut):
                optimizer.zero_grad()
                for rows in (slice(0, 7), slice(7, 12)):
                    part, labels = cut(x[rows], y[rows])
                    cost = functional.softmax_cross_entropy(net(part), labels, weight=class_weights)
                    cost.backward()
                optimizer.step()

            for start in (0, 12, 24):
                step(*(tensor.from_numpy(a[start : start + 12]) for a in (inputs, Y)))
        assert_close(pair[1][0], pair[0][0])


def check_train_on_batch_and_mean():
    pair = built_pair()
    for net, optimizer, cut in pair:
        net.compile(optimizer, loss.SoftmaxCrossEntropy())
        costs = [net.train_on_batch(*cut(X[:n], Y[:n]))[0] for n in (1, 7, 7)]
        expected = costs[-1].item() if net is pair[0][0] else expected  # noqa: F821
    assert distributed.mean(costs[-1]) == pytest.approx(expected, rel=1e-5)
    assert_close(pair[1][0], pair[0][0])
    assert copy.deepcopy(net).optimizer.steps == 3


def check_padding_never_counts():
    pair = built_pair()
    for net, optimizer, cut in pair:
        net.compile(optimizer, loss.SoftmaxCrossEntropy())
        batch = cut(X[: SIZE - 1], Y[: SIZE - 1])
        for _ in range(3):
            net.train_on_batch(*batch)
    assert_close(pair[1][0], pair[0][0])


def check_that_shards_for_evaluation_leave_backward_unambiguous():
    _, (net, optimizer, shard) = built_pair()
    distributed.mean(net(shard(tensor.from_numpy(X[:5]))).mean())
    with cs.autograd.no_grad():
        net(shard(tensor.from_numpy(X[:11])))
    local = shard(tensor.from_numpy(X[:7]))
    for _ in range(2):
        net(local).mean().backward()
    optimizer.step()
    assert_same_everywhere(weights(net))


def check_an_optimizer_that_is_not_wrapped():
    a, b = (tensor.ones(3, requires_grad=True) for _ in range(2))
    wrapped, forgotten = opt.DistOpt(sgd([a])), sgd([b])
    for other in (2, a):
        (distributed.shard(tensor.ones((5, 3))) * b * other).mean().backward()
        with pytest.warns(RuntimeWarning, match="SGD: .* wrap it in opt.DistOpt"):
            forgotten.step()
    wrapped.step()


def check_that_compiling_copies_the_weights():
    cs.seed(RANK)
    net = mlp().build((1, 6)).compile(opt.DistOpt(sgd()), loss.SoftmaxCrossEntropy())
    assert_same_everywhere(weights(net))


def check_a_parameter_that_only_one_rank_uses():
    a, b, c = (tensor.ones(3, requires_grad=True) for _ in range(3))
    optimizer = opt.DistOpt(sgd([a, b, c]))
    distributed.shard(X[:SIZE])
    (a.sum() + (b.sum() if RANK == 1 else 0)).backward()
    assert_allclose([a.grad, b.grad], [[1] * 3, [1 / SIZE] * 3], rtol=1e-6)
    assert c.grad is None
    optimizer.step()


def check_that_sums_start_during_backward():
    for graphed in (False, True):
        net = mlp().build((1, 6)).compile(opt.DistOpt(sgd()), loss.SoftmaxCrossEntropy())
        net.use_graph, start, started = graphed, all_reduce.AllReduce.start, []
        net.train_on_batch(X, Y)
        with pytest.MonkeyPatch.context() as patch, cs.profile() as profile:
            note = lambda it: started.append(time.perf_counter()) or start(it)  # noqa: B023, E731
            patch.setattr(all_reduce.AllReduce, "start", note)
            net.train_on_batch(X, Y)
        products = [e.start for e in profile._events if e.scope.backward and e.flops]
        assert len(started) > 1
        assert started[0] < products[-1]


def check_that_a_large_sum_proceeds_unattended():
    total = all_reduce.AllReduce(GROUP, tensor.zeros(1 << 19))
    total.values.set_value(RANK + 1)
    total.start()
    deadline = time.monotonic() + 60
    while total._request and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not total._request
    total.finish()
    assert_array_equal(total.values, SIZE * (SIZE + 1) / 2)


def check_dropout_differs_and_shuffling_agrees():
    built_pair()
    mask = functional.dropout(tensor.ones(64 + 4000 * RANK))
    assert len(set(GROUP.all_gather("a test", tuple(mask[:64].tolist())))) == SIZE
    assert_same_everywhere(tensor.permutation(20).tolist())

    class Noisy(cs.Model):
        def __init__(self):
            super().__init__()
            self.out, self.drawn = layer.Linear(4), set()

        def forward(self, x):
            self.drawn.add((noise := tensor.randn(x.shape))[0, 0].item())
            return self.out(x + noise)

    net = Noisy().compile(opt.DistOpt(sgd()), loss.SoftmaxCrossEntropy())
    net.fit(X, Y, batch_size=11, verbose=False)
    assert len(set().union(*GROUP.all_gather("a test", net.drawn))) == 5 * SIZE


def check_callbacks_decide_together_and_one_rank_prints():
    class Stop(callback.Callback):
        def on_batch_end(self, model, loss):
            losses.append(loss.item())

        def on_epoch_end(self, model, history):
            return RANK == 1 and len(history) == 2

    net, losses = mlp().compile(opt.DistOpt(sgd()), loss.SoftmaxCrossEntropy()), []
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert len(net.fit(X, Y, epochs=5, batch_size=11, callbacks=Stop())) == 2
    assert_same_everywhere(losses)
    assert bool(printed.getvalue()) == (RANK == 0)
    with tempfile.TemporaryDirectory() as folder:
        net.save(f"{folder}/net")
        assert bool(os.listdir(folder)) == (RANK == 0)


def check_that_a_ranks_children_are_no_ranks():
    if RANK != 1:
        return
    program = [sys.executable, "-P", "-c", "from cysinga import distributed as d; print(d.size())"]
    assert subprocess.check_output(program, timeout=60) == b"1\n"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)  # as after a fork
        with pytest.raises(RuntimeError, match="forked from rank 1"):
            distributed.barrier()


def check_what_is_refused():
    def fit(net=None, *source, **options):
        net = (net or mlp()).compile(opt.DistOpt(sgd()), loss.SoftmaxCrossEntropy())
        net.fit(*source or (X, Y), verbose=False, **options)

    with pytest.raises(ValueError, match="differ in the training data"):
        fit(None, X + RANK, Y)
    with pytest.raises(ValueError, match="differ in batch_size: 8 and 9"):
        fit(batch_size=8 + RANK)
    with pytest.raises(ValueError, match="different batches"):
        fit(None, ((X, np.roll(Y, RANK)) for _ in range(2)))
    with pytest.raises(ValueError, match="the loss became nan"):
        fit(None, np.where(np.arange(45)[:, None] == 0, np.nan, X), Y, shuffle=False)
    with pytest.raises(ValueError, match=r"differ in tensor 0: \(\(2,\)"):
        opt.DistOpt(sgd([tensor.ones(2 + RANK, requires_grad=True)]))

    _, (net, optimizer, shard) = built_pair()
    shards = [shard(tensor.from_numpy(X[:n])) for n in (7, 4)]
    with pytest.warns(RuntimeWarning, match=r"batches of \[4, 7\] samples"):
        net(shards[1]).sum().backward()
    with pytest.raises(ValueError, match="call shard just before"):
        net(shards[0]).sum().backward()
    shard(X)
    optimizer.lr = 0.1 + RANK
    with pytest.raises(ValueError, match="no longer have the same weights"):
        optimizer.step()


COMPRESSIONS = [
    {"float16": True}, {"top_k": 0.1}, {"threshold": 0.04}, {"top_k": 0.1, "float16": True}
]  # fmt: skip


def check_compression_converges_and_loses_nothing():
    for options in COMPRESSIONS:
        cs.seed(3)
        net = mlp().compile(opt.DistOpt(opt.SGD(lr=0.3), **options), loss.SoftmaxCrossEntropy())
        before = GROUP.bytes_sent
        history = net.fit(X, Y, epochs=25, batch_size=23, verbose=False)
        assert history[-1]["loss"] < 0.2 * history[0]["loss"]
        assert GROUP.bytes_sent - before <= 50 * 2 * sum(p.size for p in net.parameters())
        assert_same_everywhere(weights(net))

        w, sent = tensor.zeros(50, requires_grad=True), np.linspace(-0.05, 0.03, 50, dtype="f4")
        optimizer = opt.DistOpt(opt.SGD([w]), **options)
        for _ in range(4):
            (w * tensor.from_numpy(sent)).sum().backward()
        residual = sum(
            GROUP.all_gather("a test", tensor.to_numpy(optimizer._buckets.residuals()[w]))
        )
        assert residual.any()
        assert_allclose(tensor.to_numpy(w.grad) + residual, 4 * sent, atol=2e-4)


def check_resuming_bit_for_bit_from_a_folder_of_rank_0s():
    def run(path, epochs, **options):
        cs.seed(4 + RANK)
        net = cs.FeedForwardNet([layer.Linear(8), layer.BatchNorm1d(), layer.Dropout(), *mlp()])
        net.compile(opt.DistOpt(opt.Adam(lr=0.01), **options), loss.SoftmaxCrossEntropy())
        net.fit(X, Y, epochs=epochs, batch_size=11, checkpoint=path, resume=True, verbose=False)
        return weights(net)

    for options in [{}, *COMPRESSIONS[:2]]:
        with tempfile.TemporaryDirectory() as folder:
            expected = run(f"{folder}/whole", 3, **options)
            run(f"{folder}/broken", 1, **options)
            np.testing.assert_equal(run(f"{folder}/broken", 3, **options), expected)
            assert bool(os.listdir(folder)) == (RANK == 0)


def check_a_signal_on_one_rank_saves_the_step_of_all():
    class Signal(callback.Callback):
        def on_batch_end(self, model, loss):
            if model.optimizer.steps == 7 and RANK == SIZE - 1:
                signal.raise_signal(signal.SIGTERM)
            if model.optimizer.steps == 8 and RANK == 0:
                shutil.copy(f"{folder}/whole", f"{folder}/broken")

    def run(path, *callbacks):
        cs.seed(4 + RANK)
        net = cs.FeedForwardNet([layer.Linear(8), layer.BatchNorm1d(), layer.Dropout(), *mlp()])
        net.compile(opt.DistOpt(opt.Adam(lr=0.01)), loss.SoftmaxCrossEntropy(), metric.Accuracy())
        options = {"checkpoint": path, "resume": True, "callbacks": callbacks}
        with contextlib.redirect_stdout(said := io.StringIO()):
            history = net.fit(X, Y, epochs=2, batch_size=11, **options)
        return said.getvalue(), weights(net), [record | {"seconds": 0} for record in history]

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    with tempfile.TemporaryDirectory() as folder:
        _, *expected = run(f"{folder}/whole", Signal())
        said, *resumed = run(f"{folder}/broken")
    signal.signal(signal.SIGTERM, previous)
    assert RANK or "after step 2 of epoch 2" in said
    np.testing.assert_equal(resumed, expected)


if __name__ == "__main__":
    run_checks(globals())
