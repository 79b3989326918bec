"""The CPU's list of cases, on the GPU: values against NumPy, and gradients against the CPU's."""

import numpy as np
import pytest
from cases import CASES
from operands import leaves

from cysinga import tensor
from cysinga._ops.define import ROWS

ROW_NAMES = {row.name for row in ROWS}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def run(case, call, gpu, check):
    arguments = call.tensors(gpu)
    try:
        result = case.function(*arguments, **call.options)
    except Exception as error:
        error.add_note(f"{case.name}: {call}")
        raise
    check(result, call)
    given = zip(leaves(arguments, tensor.Tensor), leaves(call.arguments, np.ndarray), strict=True)
    for after, before in list(given)[case.in_place :]:
        assert tensor.to_numpy(after).tobytes() == before.tobytes(), "an input was changed"
    if leaves(arguments, tensor.Tensor):
        assert all(y.device is gpu for y in leaves(result, tensor.Tensor))


@each(CASES)
def test_values(case, gpu, check):
    for call in case.examples(24):
        run(case, call, gpu, check)


@each([case for case in CASES if "__" not in case.name and case.name not in ROW_NAMES - {"add"}])
def test_values_across_blocks(case, gpu, check):
    for call in case.examples(2, "large"):
        run(case, call, gpu, check)


@each([case for case in CASES if not case.in_place and "__" not in case.name])
def test_arrays_among_the_operands_go_where_the_tensors_are(case, gpu, check):
    for call in case.examples(4):
        for place, array in enumerate(call.arguments):
            if isinstance(array, np.ndarray) and len(leaves(call.arguments, np.ndarray)) > 1:
                on_cpu, on_gpu = list(call.tensors()), list(call.tensors(gpu))
                on_cpu[place] = on_gpu[place] = array
                try:
                    case.function(*on_cpu, **call.options)
                except (TypeError, AttributeError):  # it wants a Tensor there
                    continue
                check(case.function(*on_gpu, **call.options), call)


def gradients(case, call, device):
    first, *rest = arguments = call.tensors(device)
    inputs = [x for x in leaves(arguments, tensor.Tensor) if x.dtype == np.float64]
    if not inputs:
        return []
    for x in inputs:
        x.requires_grad = True
    result = case.function(first.clone() if case.in_place else first, *rest, **call.options)
    random = np.random.default_rng(0)
    outputs = [y for y in leaves(result, tensor.Tensor) if y.requires_grad]
    if outputs:
        sum((y * np.asarray(random.standard_normal(y.shape))).sum() for y in outputs).backward()
    return [tensor.to_numpy(x.grad) for x in inputs if x.grad is not None]


@each([case for case in CASES if case.gradient])
def test_gradients(case, gpu):
    for call in case.examples(6, "smooth"):
        if call.arguments:
            pairs = zip(gradients(case, call, gpu), gradients(case, call, None), strict=True)
            for actual, expected in pairs:
                np.testing.assert_allclose(actual, expected, 1e-10, 1e-12, err_msg=str(call))
