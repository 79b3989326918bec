"""The passes know operands by name, and leave alone what they have no name for."""

import numpy as np
import pytest

from cysinga import device
from cysinga._graph import constants, fusion
from cysinga._graph.nodes import Buffer, Node, new_view
from cysinga._graph.schemas import SCHEMAS, Schema

CPU = device.get_default_device()


def matrix():
    return new_view((8, 8), np.dtype("float32"))


def product_and_relu(*more_inputs, ints=()):
    weight = matrix()._replace(buffer=Buffer("fixed", 256))
    product = Node("matmul", [matrix()], [matrix(), weight, None, *more_inputs], ints)
    return [product, Node("relu", [matrix()], [*product.outputs])]


@pytest.mark.parametrize(("inputs", "ints"), [(1, 0), (2, 0), (3, 0), (0, 10)])
def test_a_launch_with_more_than_its_schema_names_is_left_alone(inputs, ints):
    nodes = product_and_relu(*[matrix() for _ in range(inputs)], ints=(0,) * ints)
    assert constants.pack_weights(fusion.absorb_epilogues(nodes, CPU), CPU) == nodes


def test_a_new_int_is_kept_once_it_is_named(monkeypatch):
    schema = SCHEMAS["matmul"]
    longer = Schema(" ".join(schema.inputs), " ".join([*schema.ints, "precision"]))
    monkeypatch.setitem(SCHEMAS, "matmul", longer)
    nodes = fusion.absorb_epilogues(product_and_relu(ints=(0,) * 9 + (7,)), CPU)
    prepare, product = constants.pack_weights(nodes, CPU)
    assert product.arguments["packed"] == prepare.outputs[0]
    assert (product.arguments["relu"], product.arguments["precision"]) == (True, 7)


def test_a_new_input_is_not_taken_for_the_addend(monkeypatch):
    monkeypatch.setitem(SCHEMAS, "matmul", Schema("a b bias scales addend mask packed"))
    scales, addend = matrix(), matrix()
    product, _ = product_and_relu(scales)
    assert product.arguments["addend"] is None
    assert product.with_arguments(addend=addend, mask=None).inputs[3:] == [scales, addend, None]
