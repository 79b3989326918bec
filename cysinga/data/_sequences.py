"""Batches of token ids whose lengths differ."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data._samples import Column, as_batch
from cysinga.device import Device

Ids = NDArray[np.int32]
IGNORED = -100  # the target of a token that is only padding


def rounded_up(count: int) -> int:
    """To one of eight sizes in each doubling, so that a few recordings serve for all batches."""
    step = 1 << max(count.bit_length() - 4, 3)
    return max(-(-count // step), 1) * step


def padded(sequences: Sequence[Ids], length: int, filling: int = 0) -> NDArray[np.int64]:
    result = np.full((len(sequences), length), filling, np.int64)
    for row, sequence in zip(result, sequences, strict=True):
        row[: len(sequence)] = sequence
    return result


def padded_inputs(ids: Sequence[Ids], types: Sequence[Ids] | None, length: int) -> dict[str, Any]:
    mask = np.arange(length) < np.array(list(map(len, ids)))[:, None]
    inputs = {"input_ids": padded(ids, length), "attention_mask": mask.astype(np.int64)}
    return inputs if types is None else inputs | {"token_type_ids": padded(types, length)}


def _is_packed_on(device: Device) -> bool:
    return "varlen_attention" in device._kernels


def _packed(sequences: Sequence[Ids], filling: int = 0) -> NDArray[np.int64]:
    count = sum(map(len, sequences))
    return np.concatenate([*sequences, np.full(rounded_up(count) - count, filling, np.int64)])


def _longest(sequences: Sequence[Ids]) -> int:
    return rounded_up(max(map(len, sequences), default=0))


class _Ragged(Column):
    def __init__(self, ids: Sequence[Ids]) -> None:
        self.shape, self._ids = (len(ids),), ids

    def fingerprint(self) -> list[Any]:
        lengths = np.array(list(map(len, self._ids)), np.int64)
        return [len(lengths), zlib.crc32(np.concatenate([lengths, *self._ids]).tobytes())]


class Tokens(_Ragged):
    """A model's inputs. A batch has them end to end or, where no kernel takes that, padded."""

    def __init__(self, ids: Sequence[Ids], types: Sequence[Ids] | None = None) -> None:
        super().__init__(ids)
        self._types = types

    def batch(self, rows: NDArray[np.int64], device: Device) -> Any:
        ids = [self._ids[row] for row in rows.tolist()]
        types = self._types and [self._types[row] for row in rows.tolist()]
        if not _is_packed_on(device):
            return as_batch(padded_inputs(ids, types, _longest(ids)), device)
        inputs = {
            "input_ids": _packed(ids),
            "position_ids": _packed([np.arange(len(it), dtype=np.int32) for it in ids]),
            "offsets": np.cumsum([0, *map(len, ids)]),
        }
        return as_batch(inputs | ({"token_type_ids": _packed(types)} if types else {}), device)


class TokenTargets(_Ragged):
    """A target for each token, laid out as `Tokens` lays those out."""

    def batch(self, rows: NDArray[np.int64], device: Device) -> Any:
        ids = [self._ids[row] for row in rows.tolist()]
        is_packed = _is_packed_on(device)
        return as_batch(
            _packed(ids, IGNORED) if is_packed else padded(ids, _longest(ids), IGNORED), device
        )
