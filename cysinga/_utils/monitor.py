"""Which way a figure of the history gets better."""

import re
from collections.abc import Mapping
from typing import Literal

_LOWER_IS_BETTER = re.compile(r"(.*_)?(loss|error|mae|mse|rmse|perplexity)", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(r"(.*_)?(accuracy|r2|f1|precision|recall)", re.IGNORECASE)

Mode = Literal["min", "max"]


def mode_of(title: str, monitor: str, mode: Mode | None) -> Mode:
    if not isinstance(monitor, str):
        raise TypeError(f"{title}: monitor must be a name such as 'val_loss', not {monitor!r}")
    if mode is None and _LOWER_IS_BETTER.fullmatch(monitor):
        return "min"
    if mode is None and _HIGHER_IS_BETTER.fullmatch(monitor):
        return "max"
    if mode not in ("min", "max"):
        raise ValueError(f"{title}: say whether {monitor} is best at mode='min' or 'max'")
    return mode


def monitored(title: str, monitor: str, record: Mapping[str, float]) -> float:
    if monitor not in record:
        raise ValueError(
            f"{title}: there is no {monitor!r} to monitor among {', '.join(record)}; names that "
            "start with val_ need validation data"
        )
    return float(record[monitor])
