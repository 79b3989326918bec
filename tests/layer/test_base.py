"""Registration, lazy sizes, modes and state dicts."""

import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import cysinga as cs
from cysinga import device, initializer, layer, opt, tensor


class Scale(layer.Layer):
    def __init__(self, size):
        super().__init__()
        self.weight = layer.Parameter(tensor.ones((size,)), lr_mult=2, decay_mult=0)
        self.calls = layer.Buffer(tensor.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.weight


def lazy_net():
    layers = [layer.Conv2d(4, 3, groups=2), layer.BatchNorm2d(), layer.Flatten(), layer.Linear(3)]
    return cs.FeedForwardNet(layers)


def test_attributes_and_containers_register():
    owner = layer.Layer()
    owner.first = Scale(2)
    owner.blocks = []
    owner.blocks.append(layer.Linear(2, 3, bias=False))
    owner.heads = {"a": (layer.Parameter(tensor.ones((1,))), "text")}
    owner.scratch = tensor.ones((2,))
    owner.first.owner = owner
    names = ["first.weight", "first.calls", "blocks.0.weight", "heads.a.0"]
    assert list(owner.state_dict()) == names
    assert [name for name, _ in owner.named_parameters()] == names[:1] + names[2:]
    assert "first" in repr(owner)


def test_a_shared_parameter_is_trained_once_and_saved_under_each_name():
    dense = layer.Linear(2, 2, bias=False)
    net = cs.FeedForwardNet([dense, dense])
    assert len(net.parameters()) == 1
    assert list(net.state_dict()) == ["0.weight", "1.weight"]


def test_a_buffer_stays_one_when_reassigned():
    scale = Scale(2)
    scale(tensor.ones((1, 2)))
    assert scale.state_dict()["calls"].item() == 1


def test_what_would_silently_go_untrained_is_refused():
    scale = Scale(2)
    with pytest.raises(TypeError, match="would not be trained"):
        scale.weight = scale.weight * 2
    scale.parts = {layer.ReLU()}
    with pytest.raises(TypeError, match="parts is a set"):
        scale.parameters()
    with pytest.raises(TypeError, match="cannot be overridden"):
        type("Custom", (layer.Layer,), {"train": lambda self: self})


def test_a_parameter_copies_its_data_and_keeps_its_spec():
    data = tensor.zeros((2, 3))
    parameter = layer.Parameter(data, initializer=initializer.Constant(4), lr_mult=2)
    assert_array_equal(data, np.zeros((2, 3)))
    assert_array_equal(parameter, np.full((2, 3), 4))
    assert parameter.requires_grad
    assert parameter.spec == {"initializer": parameter.initializer, "lr_mult": 2}


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ({"lr_mult": -1}, ValueError, "lr_mult must be at least 0"),
        ({"lr": 1}, TypeError, "a spec is a dict"),
        ({"initializer": "he"}, ValueError, "'he' is not one of"),
        ({"initializer": lambda t: t + 1}, TypeError, "in place"),
        ({"regularizer": 0.1}, TypeError, "opt.L2"),
        ({"constraint": 5}, TypeError, "callable"),
    ],
)
def test_bad_specs(spec, error, message):
    with pytest.raises(error, match=message):
        layer.Linear(2, 2, weight_spec=spec)


def test_nothing_is_listed_or_saved_before_the_sizes_are_known(tmp_path):
    net = lazy_net()
    for call in (net.parameters, net.state_dict, lambda: net.save(tmp_path / "net")):
        with pytest.raises(ValueError, match=r"0 \(Conv2d\), 1 \(BatchNorm2d\), 3 \(Linear\)"):
            call()
    with pytest.raises(AttributeError, match="until its input size is known"):
        _ = net[0].weight
    assert not list(tmp_path.iterdir())


def test_build_infers_sizes_and_changes_neither_statistics_nor_mode():
    net = lazy_net().build((None, 6, 5, 5))
    assert [p.shape for p in net.parameters()] == [(4, 3, 3, 3), (4,), (4,), (4,), (3, 36), (3,)]
    assert net[1].num_batches_tracked.item() == 0
    assert net[1].training


def test_a_weight_assigned_before_the_size_is_not_silently_replaced():
    dense = layer.Linear(2)
    dense.weight = layer.Parameter(tensor.ones((2, 3)))
    with pytest.raises(ValueError, match="give in_features"):
        dense(tensor.ones((1, 3)))


def test_load_state_dict_infers_sizes(weights_of, rng):
    source = lazy_net().build((1, 6, 5, 5))
    net = lazy_net().load_state_dict(weights_of(source))
    x = rng.normal(size=(2, 6, 5, 5))
    assert_array_equal(net.predict(x), source.predict(x))
    alone = layer.Linear(3).load_state_dict(source[3].state_dict())
    assert alone.in_features == 36


def test_state_dict_copies_and_loading_writes_in_place():
    dense = layer.Linear(2, 2)
    weight, state = dense.weight, dense.state_dict()
    before, window = tensor.to_numpy(weight), weight.detach()
    weight.set_value(7)
    assert_array_equal(state["weight"], before)
    dense.load_state_dict(state)
    assert dense.weight is weight
    assert_array_equal(window, before)


def test_every_fault_is_named_and_nothing_is_half_loaded(weights_of):
    net = lazy_net().build((1, 6, 5, 5))
    before = weights_of(net)
    state = {name: array + 1 for name, array in before.items()}
    del state["0.bias"], state["1.running_var"]
    state |= {"stray": np.zeros(1), "3.bias": np.zeros(4), "1.bias": np.zeros((1, 4))}
    unbuilt = lazy_net()
    for target in (net, unbuilt):
        with pytest.raises(ValueError, match="load_state_dict") as caught:
            target.load_state_dict(state)
        assert str(caught.value) == (
            "load_state_dict: missing: 0.bias, 1.running_var; unexpected: stray; wrong shape: "
            "1.bias is (1, 4) but should be (4,), 3.bias is (4,) but should be (3,)"
        )
    assert_equal(weights_of(net), before)
    assert unbuilt.build((1, 2, 3, 3))[3].in_features == 4


@pytest.mark.parametrize(
    ("bias", "error"), [(np.array([1e300]), ValueError), (np.array(["1"]), TypeError)]
)
def test_values_that_do_not_fit_are_refused(bias, error, weights_of):
    dense = layer.Linear(1, 1)
    before = weights_of(dense)
    with pytest.raises(error, match="bias"):
        dense.load_state_dict({"weight": np.ones((1, 1)), "bias": bias})
    assert_equal(weights_of(dense), before)


def test_modes_reach_every_layer():
    net = cs.FeedForwardNet([cs.FeedForwardNet([layer.Dropout()])])
    assert not net.eval()[0][0].training
    assert net.train()[0][0].training


def test_freezing_holds_for_parameters_made_later():
    net = lazy_net().freeze().build((1, 2, 3, 3))
    assert not any(p.requires_grad for p in net.parameters())
    assert all(p.requires_grad for p in net.unfreeze().parameters())


def test_to_device_keeps_values_and_identity(weights_of):
    net = lazy_net().build((1, 2, 3, 3))
    before, weight = weights_of(net), net[0].weight
    assert net.to_device(device.get_default_device())[0].weight is weight
    assert_equal(weights_of(net), before)
    with pytest.raises(TypeError, match="to_device"):
        net.to_device("cuda")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_trains_on_by_itself(duplicate, rng, weights_of):
    x, y = rng.normal(size=(4, 2, 3, 3)), rng.normal(size=(4, 3))
    net = lazy_net().compile(opt.SGD(lr=0.1, momentum=0.9), cs.loss.MSE())
    net.train_on_batch(x, y)
    twin, before = duplicate(net), weights_of(net)
    twin.train_on_batch(x, y)
    assert_equal(weights_of(net), before)
    net.train_on_batch(x, y)
    assert_equal(weights_of(twin), weights_of(net))


def test_a_net_from_plain_configuration():
    dense = {"type": "Linear", "out_features": 2, "name": "fc"}
    dense["weight_spec"] = {
        "initializer": "XAVIER",
        "constraint": {"type": "ClipNorm", "max_norm": 1},
    }
    net = layer.from_config({"type": "FeedForwardNet", "layers": [{"type": "ReLU"}, dense]})
    assert list(net.build((1, 5)).state_dict()) == ["fc.weight", "fc.bias"]
    assert net.fc.weight.constraint.max_norm == 1
    config = json.loads(json.dumps(net.to_config()))
    assert layer.from_config(config).to_config() == config
    with pytest.raises(ValueError, match="no type 'Dense'"):
        layer.from_config({"type": "Dense"})


def test_feed_forward_net_is_a_sequence():
    net = cs.FeedForwardNet().add(layer.ReLU()).add(layer.Linear(2, name="fc"))
    net[-1] = replacement = layer.Linear(3, 4)
    assert net.fc is replacement
    assert list(net) == [net[0], replacement]
    with pytest.raises(ValueError, match="'fit' is taken"):
        net.add(layer.ReLU(name="fit"))
    with pytest.raises(TypeError, match="expected a layer"):
        net.add(layer.ReLU)
    with pytest.raises(ValueError, match="in layer fc of FeedForwardNet"):
        net(tensor.ones((1, 5)))
