"""Switching layers between training and evaluation for a while, where threads share them."""

from cpython.pythread cimport PyThread_get_thread_ident

import sys
import threading

from cysinga._utils import system

cdef object lock = threading.Lock()
cdef object released = threading.Condition(lock)
cdef list active = [], waiting = []  # the switches of all threads, in the order that they came


def _forget_other_threads():
    """In a forked child, they will never let go."""
    global lock, released
    lock = threading.Lock()
    released = threading.Condition(lock)
    active[:] = [it for it in active if (<ModeSwitch>it).thread == PyThread_get_thread_ident()]
    waiting.clear()


system.after_fork(_forget_other_threads)


cdef class ModeSwitch:
    """Sets the mode within a ``with`` block, and afterwards gives each layer its own back.

    It first waits while another thread uses the same model, or uses a layer that one of the two
    switches. With a `training` of None, it only waits. `is_call` is for a plain call of the model,
    which other threads may make at the same time.
    """

    cdef object root, training
    cdef list layers, switched
    cdef long thread
    cdef bint is_call, is_active, is_idle

    def __init__(self, root, training, bint is_call=False):
        self.root, self.training, self.is_call = root, training, is_call
        self.layers, self.switched = root._layers(), []
        self.thread = PyThread_get_thread_ident()

    def __enter__(self):
        with lock:
            self.acquire()
        return self

    def __exit__(self, *_):
        with lock:
            self.release()

    def between(self, batches):
        """The same batches. Other threads get a turn before each, for one may be making it."""
        self.idle()
        for batch in batches:
            self.is_idle = False
            if waiting or len(active) > 1 or not self.is_active:
                with lock:
                    if not self.is_active or self.rivals(waiting) or self.rivals(active):
                        self.release()
                        self.acquire()
            yield batch
            self.idle()

    cdef idle(self):
        self.is_idle = True
        if waiting:
            with lock:
                released.notify_all()

    cdef acquire(self):
        cdef double pause = 0.0005
        waiting.append(self)
        try:
            while not self.may_start():
                released.wait(pause)  # nothing tells of a thread that has become blocked
                pause = min(2 * pause, 0.1)
        finally:
            waiting.remove(self)
        active.append(self)
        self.is_active = True
        for layer in self.switched:
            vars(layer)["training"] = self.training

    cdef release(self):
        if self.is_active:
            active.remove(self)
            self.is_active = False
            for layer in self.switched:
                vars(layer)["training"] = not self.training
            if waiting:
                released.notify_all()

    cdef bint may_start(self) except -1:
        cdef ModeSwitch other
        if self.training is not None:
            self.switched = [it for it in self.layers if it.training != self.training]
        if not active and waiting[0] is self:
            return True
        for other in self.rivals(active):
            if other.is_idle and not other.has_inner_block():
                other.release()
                return self.may_start()
            if not self.may_be_awaited_by(other):
                return False
        # First come, first served, unless those who came first are held up by another.
        for other in self.rivals(waiting[: waiting.index(self)]):
            if not other.rivals(active):
                return False
        return True

    cdef list rivals(self, list switches):
        return [it for it in switches if self.conflicts_with(it)]

    cdef bint conflicts_with(self, ModeSwitch other) except -1:
        if other.thread == self.thread:
            return False
        if other.root is self.root and not (self.is_call or other.is_call):
            return True
        return overlap(self.switched, other.layers) or overlap(other.switched, self.layers)

    cdef bint has_inner_block(self) except -1:
        inner = active[active.index(self) + 1 :]
        return self.thread in [(<ModeSwitch>it).thread for it in inner]

    cdef bint may_be_awaited_by(self, ModeSwitch other) except -1:
        """A forward or a callback may hand its model, or a part, to a thread, and wait for it."""
        if not overlap([self.root], other.layers):
            return False
        if self.is_call and other.root is not self.root:
            return True
        if other.thread in [(<ModeSwitch>it).thread for it in waiting]:
            return False
        frame = sys._current_frames().get(other.thread)
        if frame is None or frame.f_globals is not vars(threading):
            return False
        return frame.f_code.co_name in ("wait", "join", "_wait_for_tstate_lock")


def is_mode_held():
    """Whether this thread is within such a block."""
    for it in active:
        if (<ModeSwitch>it).thread == PyThread_get_thread_ident() and not (<ModeSwitch>it).is_idle:
            return True
    return False


cdef bint overlap(list some, list others) except -1:
    return len(some) > 0 and not set(map(id, some)).isdisjoint(map(id, others))
