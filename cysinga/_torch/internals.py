"""All that touches PyTorch's private interfaces, which may change with its version."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition

_KEYS = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd


def trace(
    module: Any,
    inputs: list[Any],
    rewrite: Callable[[Any], None],
    compile_graph: Callable[[Any, int | None, Any], Callable[[list[Any]], Any]],
    decompositions: Mapping[Any, Any],
) -> Any:
    """Have AOTAutograd make graphs of ATen operations, and compile each.

    `rewrite` edits the graph of both passes before it is split. `compile_graph` also gets, for a
    forward graph, how many results come before those saved for backward, and the backward graph.
    """
    visible: int | None = None
    backward: Any = None

    def partition(joint: Any, joint_inputs: Any, **options: Any) -> Any:
        nonlocal visible, backward
        rewrite(joint.graph)
        forward, backward = default_partition(joint, joint_inputs, **options)
        visible = options["num_fwd_outputs"]
        return forward, backward

    def boxed(graph: Any, visible: int | None = None, backward: Any = None) -> Any:
        compiled: Any = compile_graph(graph, visible, backward)
        compiled._boxed_call = True  # it takes a list, which it empties
        return compiled

    def for_inference(graph: Any, _: Any) -> Any:
        rewrite(graph.graph)
        return boxed(graph)

    backend = aot_autograd(
        fw_compiler=lambda graph, _: boxed(graph, visible, backward),
        bw_compiler=lambda graph, _: boxed(graph),
        inference_compiler=for_inference,
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,  # or recomputing would find its inputs changed
    )
    return backend(module, inputs)


@contextlib.contextmanager
def overriding(kernels: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Replace how tracing takes these operations apart, before autograd sees them.

    A kernel may return NotImplemented. With None, an operation is traced as eager mode runs it.
    """
    before = {op: dict(op.py_kernels) for op in kernels}

    def or_else(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            result = kernel(*arguments, **keywords)
            if result is not NotImplemented:
                return result
            usual = before[op].get(_KEYS[0], lambda *a, **k: as_in_eager_mode(op, *a, **k))
            return usual(*arguments, **keywords)

        return run

    try:
        for op, kernel in kernels.items():
            op._dispatch_cache.clear()
            for key in _KEYS:
                op.py_kernels.pop(key, None)
                if kernel is not None:
                    op.py_kernels[key] = or_else(op, kernel)
        yield
    finally:
        for op, original in before.items():
            op._dispatch_cache.clear()
            op.py_kernels.clear()
            op.py_kernels.update(original)


def as_in_eager_mode(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call a composite operation's own definition."""
    return op._op_dk(_KEYS[0], *arguments, **keywords)


def is_plain(x: Any) -> bool:
    """Whether a tensor that is being traced is neither a subclass nor inside ``torch.func``."""
    is_subclass = torch.utils._python_dispatch.is_traceable_wrapper_subclass(x)
    return not (is_subclass or torch._C._are_functorch_transforms_active())


def hint(number: Any) -> Any:
    """The value in the first call, found without adding a guard. None if it depends on data."""
    return number.node.hint if is_symbolic(number) else number


def is_symbolic(value: object) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def schema_of(target: Any) -> Any:
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def is_backward(node: Any) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def openmp_functions() -> tuple[int, int]:
    """The addresses of GOMP_parallel and omp_get_thread_num in PyTorch's runtime, or zeros."""
    library = ctypes.CDLL(torch._C.__file__)
    found: list[Any] = [
        getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")
    ]
    parallel, number = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in found)
    return (parallel, number) if parallel and number else (0, 0)
