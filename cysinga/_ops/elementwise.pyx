"""What every row of the elementwise table shares: promotion, broadcasting, launch and gradient."""

cimport cython
from libc.math cimport INFINITY

from cysinga._engine.autograd cimport Context, close_record, open_record, wants_record
from cysinga._engine.op cimport Op, autocast_dtype
from cysinga._core cimport Tensor, allocate, copy_of, dtype_code, launch, resolve_device
from cysinga._launch cimport (
    CS_BFLOAT16,
    CS_BOOL,
    CS_FLOAT32,
    CS_FLOAT64,
    CS_INT64,
    cs_compute_dtype,
    cs_is_float,
    cs_is_integer,
    cs_promote,
    cs_view,
)
from cysinga._layout cimport may_overlap, repeats_elements, same_layout, same_shape

import numpy as np

from cysinga._core import DTYPES
from cysinga._dtypes import TABLE
from cysinga._ops.exchange import as_tensor
from cysinga._ops.row import KINDS, variables_in
from cysinga._ops.row_gradients import recorded_gradient

cdef tuple dtype_arguments = tuple([(code,) for code in range(len(DTYPES))])
cdef tuple integer_ranges = tuple([
    (np.iinfo(dtype).min, np.iinfo(dtype).max) if cs_is_integer(code) else None
    for code, dtype in enumerate(DTYPES)
])
cdef tuple numpy_types = (np.ndarray, np.generic)

# Under autocast, as in PyTorch. Their results or their gradients outgrow float16.
NEED_FLOAT32 = frozenset(
    "cosh cube exp expm1 log log10 log1p log2 power reciprocal rsqrt sinh square tan".split()
)

KERNELS = {}  # every kernel of the table, and whether its result has the dtype that it computes in


class RangeError(OverflowError, ValueError):
    """A Python number does not fit a dtype."""


cdef bint fits(object number, int dtype) except -1:
    low, high = <tuple>integer_ranges[dtype]
    return low <= number <= high


cdef object number_for(str name, object number, int dtype):
    if dtype == CS_BOOL:
        return number != 0
    if cs_is_float(dtype):
        try:
            return float(number)
        except OverflowError:
            pass
    else:
        if isinstance(number, float) and number - number == 0:
            number = int(number)
        if fits(number, dtype):
            return number
    if isinstance(number, int) and number.bit_length() > 128:
        number = f"an integer of {number.bit_length()} bits"
    raise RangeError(f"{name}: {number} is out of range for {DTYPES[dtype]}")


def fit_number(str name, number, dtype):
    """A Python number as a launch wants it for `dtype`. Raises if it cannot be stored there."""
    return number_for(name, number, dtype_code(dtype))


cdef Tensor allocate_result(str name, tuple operands, int dtype):
    """With the broadcast shape, in the memory order of the first operand that has that shape."""
    cdef cs_view shape
    cdef const cs_view* model = &shape
    cdef const cs_view* view
    cdef int axis, place
    cdef object device = None
    shape.ndim = 0
    for operand in operands:
        if isinstance(operand, Tensor):
            shape.ndim = max(shape.ndim, (<Tensor>operand).view.ndim)
            device = (<Tensor>operand).memory.device
    for axis in range(shape.ndim):
        shape.shape[axis] = 1
    for operand in operands:
        if isinstance(operand, Tensor):
            view = &(<Tensor>operand).view
            for axis in range(view.ndim):
                place = shape.ndim - view.ndim + axis
                if shape.shape[place] == 1:
                    shape.shape[place] = view.shape[axis]
                elif view.shape[axis] != 1 and view.shape[axis] != shape.shape[place]:
                    shapes = [str(x.shape) for x in operands if isinstance(x, Tensor)]
                    raise ValueError(f"{name}: shapes {' and '.join(shapes)} do not broadcast")
    for operand in operands:
        if model == &shape and isinstance(operand, Tensor):
            view = &(<Tensor>operand).view
            if same_shape(view, &shape) and not repeats_elements(view):
                model = view
    return allocate(resolve_device(device), model, dtype, model != &shape)


@cython.final
cdef class Elementwise(Op):
    cdef bint to_float, compares, logical, undoes_autocast
    cdef int dtypes  # a bit for each that it computes in
    cdef object row
    cdef tuple origins  # of a, b, c and y
    cdef tuple gradients  # for each operand, its kernel (None to pass g on) and what that reads

    def __init__(self, row):
        Op.__init__(self, row.name, None, self.differentiate, backward_is_ops=True)
        self.row, self.origins = row, (0, 1, 2, row.arity)
        self.to_float, self.compares = row.rule == "float", row.rule == "compare"
        self.logical, self.undoes_autocast = row.rule == "logical", row.name in NEED_FLOAT32
        self.dtypes = sum([1 << n for n, it in enumerate(TABLE) if it.kind in KINDS[row.rule]])
        self.gradients = tuple([
            (None if gradient == "g" else row.gradient_kernel(place), variables_in(gradient))
            for place, gradient in enumerate(row.gradients)
        ])
        KERNELS[row.name] = not self.compares
        KERNELS.update({kernel: True for kernel, _ in self.gradients if kernel is not None})

    def operator(self, a, b):
        if is_operand(a) and is_operand(b):
            return self.dispatch((a, b))
        return NotImplemented

    cdef object run(self, tuple operands, bint decompose):
        cdef int dtype, result_dtype
        cdef Context context
        operands = self.promote(operands, &dtype, &result_dtype)
        cdef Tensor result = allocate_result(self.__name__, operands, result_dtype)
        launch(self.__name__, (result,), operands, <tuple>dtype_arguments[dtype])
        if cs_is_float(result_dtype) and self.gradients and wants_record(operands):
            context = open_record(self, operands)
            context.origins = self.origins
            close_record(context, result, self.to_save(context, operands, result))
        return result

    def update(self, Tensor target not None, other):
        """target = op(target, other), with no temporary. Returns False, having only checked the
        operands, if the call has to be recorded instead."""
        cdef int dtype, result_dtype
        cdef tuple operands = self.promote((target, other), &dtype, &result_dtype)
        cdef const cs_view* view
        if result_dtype != target.view.dtype and not np.can_cast(
            DTYPES[result_dtype], target.dtype, "same_kind"
        ):
            raise TypeError(
                f"{self.__name__}: a {DTYPES[result_dtype]} result cannot be stored in place in a "
                f"{target.dtype} tensor"
            )
        cdef bint recorded = wants_record(operands)
        if isinstance(operands[1], Tensor):
            view = &(<Tensor>operands[1]).view
            if not broadcasts_to(view, &target.view):
                raise ValueError(
                    f"{self.__name__}: shape {operands[1].shape} does not broadcast to the "
                    f"{target.shape} that is being changed in place"
                )
            if not recorded and may_overlap(view, &target.view) and not (
                view.data == target.view.data
                and view.dtype == target.view.dtype
                and same_layout(view, &target.view)
            ):
                operands = (target, copy_of(<Tensor>operands[1]))
        if not recorded:
            launch(self.__name__, (target,), operands, <tuple>dtype_arguments[dtype])
        return not recorded

    cdef tuple promote(self, tuple operands, int* dtype, int* result_dtype):
        """Choose the dtypes, and give the operands as tensors and as numbers that suit them."""
        cdef int widest = CS_BOOL
        cdef bint all_floats = True, has_number = False, has_int = False, has_float = False
        for operand in operands:
            if isinstance(operand, Tensor):
                widest = cs_promote(widest, (<Tensor>operand).view.dtype)
                all_floats &= cs_is_float((<Tensor>operand).view.dtype)
            elif isinstance(operand, (float, int)):
                has_number = True
                has_float |= isinstance(operand, float)
                has_int |= not isinstance(operand, (float, bool))
            else:
                return self.promote(self.converted(operands), dtype, result_dtype)

        if self.logical:
            widest = CS_BOOL
        elif self.compares and not all_floats and (has_float or cs_is_float(widest)):
            widest = CS_FLOAT64  # so that large integers are compared exactly
        elif not cs_is_float(widest) and (has_float or self.to_float):
            widest = CS_FLOAT32
        elif widest == CS_BOOL and has_int:
            widest = CS_INT64
        elif self.undoes_autocast and DTYPES[widest] is autocast_dtype():
            widest = CS_FLOAT32
        if not self.dtypes >> widest & 1:
            raise TypeError(f"{self.__name__}: not defined for {DTYPES[widest]} operands")
        if has_number:
            if self.compares:
                operands = comparable(self.__name__, operands, &widest)
            operands = tuple([
                x if isinstance(x, Tensor) else number_for(self.__name__, x, widest)
                for x in operands
            ])
        result_dtype[0] = CS_BOOL if self.compares else widest
        dtype[0] = cs_compute_dtype(widest)
        return operands

    cdef tuple converted(self, tuple operands):
        cdef object device = None, floats = DTYPES[CS_FLOAT32]
        for operand in operands:
            if isinstance(operand, Tensor):
                device = operand.device
                floats = operand.dtype if operand._is_float else floats
        values = []
        for operand in operands:
            if isinstance(operand, np.generic) and operand.dtype is DTYPES[CS_BFLOAT16]:
                values.append(float(operand))
            elif isinstance(operand, np.generic) and operand.dtype.kind in "biuf":
                values.append(float(operand) if operand.dtype.kind == "f" else operand.item())
            elif isinstance(operand, (float, int)):
                values.append(operand)
            else:
                values.append(as_tensor(self.__name__, operand, device, floats))
        return tuple(values)

    cdef tuple to_save(self, Context context, tuple operands, Tensor result):
        """(a, b, c, y), with None for each that no wanted gradient reads."""
        cdef list saved = None
        cdef Py_UCS4 variable
        for place in range(len(operands)):
            if context.needs_input_grad[place]:
                for variable in <str>self.gradients[place][1]:
                    if variable != "g":
                        saved = saved or [None] * 4
                        index = "abcy".index(variable)
                        saved[index] = result if variable == "y" else operands[index]
        return () if saved is None else tuple(saved)

    def differentiate(self, Context context, Tensor g):
        cdef dict values = dict(zip("abcy", context.saved_tensors), g=g)
        results = []
        for place, wanted in enumerate(context.needs_input_grad):
            kernel, variables = <tuple>self.gradients[place]
            if not wanted or kernel is None:
                results.append(g if wanted else None)
            elif context.creates_graph:
                results.append(recorded_gradient(self.row, place, values, run_gradient))
            else:
                results.append(run_gradient(g, kernel, tuple([values[it] for it in variables])))
        return tuple(results)


cpdef Tensor run_gradient(Tensor g, str kernel, tuple operands):
    # A saved tensor, rather than g, knows the order that the next node will want.
    cdef Tensor result = allocate_result(kernel, operands[::-1] + (g,), g.view.dtype)
    launch(kernel, (result,), operands or (g,), dtype_arguments[cs_compute_dtype(g.view.dtype)])
    return result


cdef inline bint is_operand(object value) except -1:
    return isinstance(value, (Tensor, float, int, list, tuple)) or isinstance(value, numpy_types)


cdef bint broadcasts_to(const cs_view* view, const cs_view* target) noexcept:
    cdef int axis, extra = target.ndim - view.ndim
    for axis in range(view.ndim):
        if extra < 0 or view.shape[axis] not in (1, target.shape[extra + axis]):
            return False
    return True


cdef tuple comparable(str name, tuple operands, int* dtype):
    """As in NumPy, an integer beyond the dtype's range can be compared, and a float is rounded."""
    cdef list values = list(operands)
    for place, x in enumerate(operands):
        if isinstance(x, Tensor):
            continue
        if dtype[0] != cs_compute_dtype(dtype[0]):
            with np.errstate(over="ignore"):
                values[place] = float(DTYPES[dtype[0]].type(number_for(name, x, dtype[0])))
        elif cs_is_integer(dtype[0]) and not fits(x, dtype[0]):
            dtype[0] = CS_INT64
            if not fits(x, CS_INT64):
                dtype[0], values[place] = CS_FLOAT64, INFINITY if x > 0 else -INFINITY
    return tuple(values)
