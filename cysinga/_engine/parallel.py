"""Where operations, layers and optimizers learn that ranks train together. `_ranks` sets it."""

import contextlib
from collections.abc import Iterator
from typing import Any

team: Any = None  # the Team, once one of several ranks has made a DistOpt or cut a share


@contextlib.contextmanager
def drawing(*, apart: bool) -> Iterator[None]:
    """The noise of a forward pass must differ between the ranks, and new weights must not."""
    if team is None:
        yield
        return
    before, team.draws_apart = team.draws_apart, apart
    try:
        yield
    finally:
        team.draws_apart = before
