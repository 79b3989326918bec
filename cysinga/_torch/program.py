"""A list of calls, run in order. Each value is dropped after its last use."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx.node import map_arg

from cysinga._torch.lowering import Call


class Program:
    def __init__(self, inputs: Sequence[Any], calls: Sequence[Call], outputs: Any) -> None:
        """A call whose `node` is a list gives a value for each node in that."""
        self._inputs, self._outputs = inputs, outputs
        later: set[Any] = set()
        map_arg(outputs, later.add)
        self._steps: list[tuple[Call, set[Any]]] = []
        for call in reversed(calls):
            used = set(call.node if isinstance(call.node, list) else [call.node])
            map_arg((call.arguments, call.keywords), used.add)
            self._steps.append((call, used - later))
            later |= used
        self._steps.reverse()

    def __call__(self, arguments: list[Any], through: Callable[..., Any] | None = None) -> Any:
        """It empties the list. `through` makes each call, given the call and its arguments."""
        values = dict(zip(self._inputs, arguments, strict=True))
        arguments.clear()
        value_of = values.__getitem__
        for call, dead in self._steps:
            node, function, given, keywords = call
            given = map_arg(given, value_of)
            keywords = keywords and map_arg(keywords, value_of)
            result = through(call, given, keywords) if through else function(*given, **keywords)
            if isinstance(node, list):
                values.update(zip(node, result, strict=True))
            else:
                values[node] = result
            for each in dead:
                del values[each]
        return map_arg(self._outputs, value_of)
