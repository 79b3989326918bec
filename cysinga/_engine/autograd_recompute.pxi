# Nodes that save nothing, because the code that made them can be run again.

@cython.final
cdef class Region:
    """The nodes that one call of a function records. `rerun` calls it again in the same way."""

    cdef object rerun
    cdef list outline  # of each call. The second run must find them the same
    cdef dict places  # of the nodes that save something, by their numbers
    cdef list fresh  # the nodes of the second run
    cdef bint is_rerunning

    def __init__(self, rerun):
        self.rerun, self.outline, self.places, self.fresh = rerun, [], {}, []

    def run(self, function):
        global open_region
        cdef PyObject* outer = open_region
        open_region = <PyObject*>self
        try:
            return function()
        finally:
            open_region = outer

    cdef int note(self, object function, tuple arguments) except -1:
        shapes = [x.shape for x in arguments if isinstance(x, Tensor)]
        self.outline.append((function, shapes, versions_of(arguments)))
        return 0

    cdef int take(self, Context node) except -1:
        if self.is_rerunning:
            self.fresh.append(node)
            return 0
        self.places[node.sequence] = len(self.places)
        node.saved = node.inputs = None
        node.recompute = self.recomputed
        return 0

    def recomputed(self, Context node):
        """The node that the second run made in its place. Each is kept until it is asked for."""
        place = self.places[node.sequence]
        with accumulating:
            if not self.fresh or self.fresh[place] is None:
                self.run_again()
            found, self.fresh[place] = self.fresh[place], None
        return found

    cdef run_again(self):
        cdef Context node
        first, self.outline, self.fresh, self.is_rerunning = self.outline, [], [], True
        previous = set_grad_enabled(True)
        try:
            self.run(self.rerun)
        finally:
            set_grad_enabled(previous)
            fresh, self.fresh, self.is_rerunning = self.fresh, [], False
            second, self.outline = self.outline, first
        if second != first or len(fresh) != len(self.places):
            raise GradientError(
                "checkpoint: the function did not repeat its first run; it may take another path, "
                "or a tensor that it uses may have been changed in place"
            )
        # Without their edges, each lets go of its tensors as soon as it has been used.
        self.fresh = [saved_by(node) for node in fresh]


cdef Context saved_by(Context node):
    cdef Context copy = Context.__new__(Context)
    copy.saved, copy.versions = node.saved, node.versions
    copy.inputs, copy.input_versions = node.inputs, node.input_versions
    return copy
