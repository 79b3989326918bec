cpdef object describe(object value, list tensors)
cpdef object rebuild(object template, object tensors)
