"""Gradients that a step has applied are only made whole if they are read. Nobody can tell."""

import copy
import gc
import pickle

import numpy as np
import pytest
from replaying import assert_same, operations, same_both_ways

import cysinga as cs
from cysinga import functional, graph, layer, loss, opt, tensor

OPTIMIZERS = {
    "sgd": lambda: opt.SGD(lr=0.1),
    "momentum": lambda: opt.SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adagrad": lambda: opt.AdaGrad(lr=0.1),
    "rmsprop": lambda: opt.RMSProp(lr=0.01, momentum=0.5, centered=True),
    "adam": lambda: opt.Adam(lr=0.01, amsgrad=True, weight_decay=0.1),
    "adamw": lambda: opt.AdamW(lr=0.01),
    "clipped": lambda: opt.AdamW(lr=0.01, constraint=opt.ClipGlobalNorm(0.1)),
}


def text_net(optimizer="adamw", width=37, dtype="float32"):
    layers = [layer.Embedding(900, width, padding_idx=3, dtype=dtype), layer.Flatten()]
    layers += [layer.Linear(120, dtype=dtype), layer.Tanh(), layer.Linear(4, dtype=dtype)]
    net = cs.FeedForwardNet(layers).build((1, 9), "int64")
    return net.compile(OPTIMIZERS[optimizer](), loss.SoftmaxCrossEntropy())


def step(net, count=12):
    ids = tensor.randint(0, 30, (count, 9)) * tensor.randint(0, 31, (count, 9))
    return net.train_on_batch(ids, tensor.randint(0, 4, count))


def gradients(net):
    return [parameter.grad for parameter in net.parameters()]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_update_of_an_embedding_is_the_dense_one(variant, optimizer, dtype):
    def scenario():
        net = text_net(optimizer, dtype=dtype)
        yield [step(net, count) for count in (12, 12, 1, 150, 12)], gradients(net)
        yield net.state_dict(), dict(net.optimizer.state_dict())

    cs.set_num_threads(3)
    same_both_ways(scenario)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_embeddings_gradient_is_not_made_whole(optimizer):
    net = text_net(optimizer)
    names = operations(lambda: step(net))
    assert "sparse_embedding_gradient" in names
    assert "embedding_gradient" not in names


def test_gradients_that_are_kept_stay_as_they_were():
    def scenario():
        first, second, kept = text_net(), text_net(), []
        for _ in range(3):
            step(first), step(second), first.predict(tensor.randint(0, 900, (5, 9)))
            kept.append(gradients(first))
        assert all(a is b for a, b in zip(kept[-1], gradients(first), strict=True))
        yield kept, gradients(second)

    same_both_ways(scenario)


@pytest.mark.parametrize("replays", [False, True])
def test_a_later_backward_pass_adds_to_them(replays):
    def scenario():
        net, ids = text_net(), tensor.randint(0, 900, (5, 9))

        def backward(ids):
            net(ids).sum().backward()

        backward = graph.replay(backward) if replays else backward
        for _ in range(3):
            step(net), backward(ids)
            yield gradients(net)

    same_both_ways(scenario)


def test_they_can_be_cleared_copied_and_pickled():
    def scenario():
        net = text_net()
        for duplicate in copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)):
            step(net)
            yield [duplicate(parameter).grad for parameter in net.parameters()]
        step(net), net.optimizer.zero_grad()
        assert gradients(net) == [None] * 5

    same_both_ways(scenario)


def test_a_tied_embedding_gets_both_gradients():
    def scenario():
        table = layer.Parameter(tensor.randn((500, 40)))
        adam = opt.Adam([table], lr=0.01)

        @graph.replay
        def tied(ids):
            adam.zero_grad()
            functional.softmax_cross_entropy(
                functional.embedding(ids, table) @ table.T, ids
            ).backward()
            adam.step()

        for _ in range(3):
            tied(tensor.randint(0, 500, 20))
            yield table.detach(), table.grad

    same_both_ways(scenario)


def trained(x, width):
    net = cs.FeedForwardNet([layer.Linear(width), layer.Tanh(), layer.Linear(x.shape[1])])
    net.compile(opt.SGD(lr=0.1), loss.MSE()).train_on_batch(x, x)
    return net


def in_use():
    gc.collect()
    return cs.device.get_default_device().memory_stats()["in_use"]


def test_one_arena_at_most_is_held_and_only_until_the_cache_is_emptied():
    x = tensor.randn((1024, 512))
    x.device.empty_cache()
    before, weights = in_use(), 2 * 512 * 512 * 4
    nets = [trained(x, 512)]
    arena = in_use() - before - weights
    assert arena > 2 * weights
    nets += [trained(x, 512) for _ in range(3)]
    assert in_use() - before < 7.1 * weights + arena
    x.device.empty_cache()
    assert in_use() - before < 8.1 * weights
    assert all(np.asarray(net[0].weight.grad).any() for net in nets)


def test_small_gradients_do_not_hold_a_large_arena():
    x = tensor.randn((20000, 128))
    before, net = in_use(), trained(x, 128)
    assert in_use() - before < x.size
    assert net[0].weight.grad.shape == (128, 128)


def test_plain_sgd_leaves_idle_rows_as_they_are(variant):
    def scenario():
        net = text_net("sgd")
        net[0].weight.detach().set_value(1e-40)
        yield step(net), net.state_dict()

    same_both_ways(scenario)


def test_frozen_weights_stay_packed_until_they_change():
    def scenario():
        net = text_net()
        net[2].freeze()
        for changes in True, False, True:
            if changes:
                net[2].weight.gaussian(0, 0.1)
            packs = "matmul_prepare" in operations(lambda: step(net))
            seen.append(packs)
            yield net.state_dict()

    seen = []
    same_both_ways(scenario)
    assert_same(seen[3:], [True, False, True])
