"""Making the next items of an iterable on a thread, while the caller works on this one."""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def prefetched(iterable: Iterable[_Item], depth: int) -> Generator[_Item, None, None]:
    """The items of `iterable`, made at most `depth` ahead. A depth of 0 uses no thread.

    ``iter(iterable)`` is called on the consumer's thread, when the first item is asked for. An
    error is raised in the consumer, after the items before it. Closing or dropping the generator
    waits for the item that is being made, and ends the thread.
    """
    items = iter(iterable)
    if depth < 1:
        yield from items
        return
    made: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    stopped = threading.Event()

    def make() -> None:
        try:
            while wanted.get() and not stopped.is_set():
                made.put((next(items), None))
        except BaseException as error:
            made.put((None, error))

    for _ in range(depth):
        wanted.put(True)
    thread = threading.Thread(target=make, name="cysinga-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = made.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            wanted.put(True)
            yield item
    finally:
        stopped.set()
        wanted.put(False)
        # The garbage collector may close this generator from any thread, or at exit.
        if thread is not threading.current_thread() and threading.main_thread().is_alive():
            thread.join()
