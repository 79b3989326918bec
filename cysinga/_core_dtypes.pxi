# The table of dtypes, as NumPy's objects.

from cysinga._launch cimport cs_compute_dtype, cs_promote

import ml_dtypes  # no-cython-lint: it gives NumPy its bfloat16

from cysinga._dtypes import TABLE

DTYPES = tuple(np.dtype(row.name) for row in TABLE)

cdef tuple dtypes = DTYPES
cdef dict dtype_codes = {dtype: code for code, dtype in enumerate(DTYPES)}


cpdef int dtype_code(object dtype) except -1:
    cdef int place
    for place in range(len(dtypes)):  # far quicker than NumPy's hash
        if dtype is dtypes[place]:
            return place
    if isinstance(dtype, int):
        raise TypeError(f"{dtype} is not a dtype; the lengths of a shape go in one tuple")
    code = None if dtype is None else dtype_codes.get(np.dtype(dtype))
    if code is None:
        raise TypeError(
            f"dtype {dtype and np.dtype(dtype)} is not one of {', '.join(map(str, dtypes))}"
        )
    return code


def as_dtype(dtype):
    """The dtype that a NumPy type or a name stands for."""
    return dtypes[dtype_code(dtype)]


def is_float(dtype):
    return cs_is_float(dtype_code(dtype))


def compute_dtype(dtype):
    """The dtype that kernels do the arithmetic of `dtype` in: float32 for those of 16 bits."""
    return dtypes[cs_compute_dtype(dtype_code(dtype))]


def promote_types(first, *others):
    cdef int code = dtype_code(first)
    for other in others:
        code = cs_promote(code, dtype_code(other))
    return dtypes[code]
