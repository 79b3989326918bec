import nn_reference as reference
import numpy as np
import pytest
from replaying import arrays, assert_same

from cysinga import functional, graph, opt, tensor

OPTIMIZERS = {
    "sgd": lambda p: opt.SGD(p, lr=0.1),
    "momentum": lambda p: opt.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda p: opt.SGD(p, lr=0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda p: opt.AdaGrad(p, lr=0.1, weight_decay=0.1),
    "rmsprop": lambda p: opt.RMSProp(p, lr=0.1),
    "rmsprop with momentum": lambda p: opt.RMSProp(p, lr=0.1, momentum=0.8),
    "adam": lambda p: opt.Adam(p, lr=0.1, weight_decay=0.1),
    "centered": lambda p: opt.RMSProp(p, lr=0.01, alpha=0.9, momentum=0.5, centered=True),
    "amsgrad": lambda p: opt.Adam(p, lr=0.1, betas=(0.9, 0.5), amsgrad=True),
    "adamw": lambda p: opt.AdamW(p, lr=0.1, weight_decay=0.1),
    "clipped sgd": lambda p: opt.SGD(p, lr=0.1, constraint=opt.ClipGlobalNorm(9)),
    "clipped adagrad": lambda p: opt.AdaGrad(p, lr=0.1, eps=1, constraint=opt.ClipGlobalNorm(9)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_equal_the_cpus_in_float64(gpu, name, dtype, tolerance):
    def trained(device, dtype):
        start, *gradients = np.random.default_rng(0).uniform(-1, 1, (4, 1303)).astype(dtype)
        parameters = [reference.laid_out(start, how, device) for how in ("row-major", "misaligned")]
        for parameter in parameters:
            parameter.requires_grad = True
        optimizer = OPTIMIZERS[name](parameters)
        for gradient in gradients:
            for parameter in parameters:
                parameter.grad = tensor.from_numpy(gradient, device)
            optimizer.step()
        return arrays(parameters)

    aligned, misaligned = trained(gpu, dtype)
    assert_same(aligned, misaligned)
    assert reference.relative_error(aligned, trained(None, "float64")[0]) < tolerance


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_a_bad_label_changes_no_weight_before_it_is_raised(gpu, name):
    weight = tensor.ones(4, device=gpu, requires_grad=True)
    running = tensor.zeros(4, device=gpu), tensor.ones(4, device=gpu)
    x, optimizer = tensor.randn((2, 4), device=gpu), OPTIMIZERS[name]([weight])

    def step(labels):
        optimizer.zero_grad()
        scores = functional.batch_norm(x, *running, weight, training=True)
        functional.softmax_cross_entropy(scores, tensor.from_numpy(labels, gpu)).backward()
        optimizer.step()

    step([0, 1])
    before = arrays(weight)
    step([0, 4])
    statistics = [vector.clone() for vector in running]
    step([0, 1])
    with pytest.raises(ValueError, match="label 4"):
        gpu.synchronize()
    assert_same([weight, running], [before, statistics])
    step([0, 1])
    assert (arrays(weight) != before).all()


@pytest.mark.parametrize("wrap", [lambda step: step, graph.replay], ids=["eager", "graph"])
def test_state_follows_a_parameter_that_is_moved_by_hand(gpu, wrap):
    def trained(places):
        weight = tensor.arange(1.0, 5.0)
        weight.requires_grad = True
        optimizer = opt.Adam([weight], lr=0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            (weight * weight).sum().backward()
            optimizer.step()

        for place in places:
            weight.to_device(place)
            for _ in range(3):
                step()
        return weight.tolist()

    cpu = tensor.zeros(()).device
    np.testing.assert_allclose(trained([cpu, gpu, cpu]), trained([cpu] * 3), 1e-5)
