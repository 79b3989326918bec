"""Pictures of a model's answers against the true ones."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga._cli import console
from cysinga._model.history import new_figure
from cysinga._utils.tables import printable

_MAX_CLASSES, _MAX_WITH_COUNTS, _MAX_NAME_LENGTH = 100, 20, 28
_MAX_OUTPUTS, _MAX_POINTS = 9, 20_000


def confusion(true: NDArray[Any], predicted: NDArray[Any], names: Sequence[str], part: str) -> Any:
    """A row for each true class, coloured by its shares. Of many classes, the worst are shown."""
    title = f"accuracy {np.mean(true == predicted):.4f} on the {part} data"
    shown = np.arange(len(names))
    if len(names) > _MAX_CLASSES:
        wrong = true != predicted
        errors = np.bincount(np.r_[true[wrong], predicted[wrong]], minlength=len(names))
        shown = np.sort(np.argsort(-errors, kind="stable")[:_MAX_CLASSES])
        title += f"\nthe {_MAX_CLASSES} of {len(names):,} classes with the most errors"
    size = len(shown)
    places = np.full(len(names), size)  # the others share a last place, which is cut off
    places[shown] = np.arange(size)
    counts = np.zeros((size + 1, size + 1), np.int64)
    np.add.at(counts, (places[true], places[predicted]), 1)
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[:size, :size]

    labels, families = _labels([names[int(n)] for n in shown], [f"class {n}" for n in shown])
    has_counts = size <= _MAX_WITH_COUNTS
    points = 10 if has_counts else 7
    longest = max(map(len, labels))
    side = max(size * (0.48 if has_counts else 0.125), 3.2) + longest * points / 130
    figure = new_figure((side + 1.9, side + 1))
    axes = figure.add_subplot()
    from matplotlib.colors import PowerNorm

    # By the square root, so that rare mistakes show.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    figure.colorbar(image, ax=axes, shrink=0.6, label="share of the true class")
    style = {"parse_math": False, "fontfamily": families, "fontsize": points}
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if has_counts else {}
    turned = (
        {} if longest <= (max(4, 30 // size) if has_counts else 1) else slant or {"rotation": 90}
    )
    axes.set_xticks(range(size), labels, **style, **turned)
    axes.set_yticks(range(size), labels, **style)
    axes.set(xlabel="predicted", ylabel="true", title=title)
    for row, column in np.argwhere(counts[:size, :size]) if has_counts else ():
        colour = "white" if shares[row, column] > 0.35 else "black"
        number = str(counts[row, column])
        axes.text(column, row, number, ha="center", va="center", color=colour, fontsize=9)
    return figure


def scatter(true: NDArray[Any], predicted: NDArray[Any], target: str | None, part: str) -> Any:
    """A panel for each of the first outputs, in which a perfect answer lies on the diagonal."""
    outputs = min(true.shape[1], _MAX_OUTPUTS)
    plain = ["the target"] if outputs == 1 else [f"output {n}" for n in range(outputs)]
    labels, families = _labels([target] if target else plain, plain)
    columns = min(outputs, 3)
    rows = math.ceil(outputs / columns)
    figure = new_figure((4.8 * columns, 4.8 * rows))
    for place, label in enumerate(labels):
        axes = figure.add_subplot(rows, columns, place + 1)
        error = np.abs(true[:, place] - predicted[:, place]).mean()
        x, y = (values[:: len(true) // _MAX_POINTS + 1, place] for values in (true, predicted))
        ends = [min(x.min(), y.min()), max(x.max(), y.max())]
        axes.plot(ends, ends, color="grey", linewidth=1)
        axes.scatter(x, y, s=14, linewidths=0, alpha=0.7 if len(x) < 1000 else 0.25)
        title = f"{label}\nmean error {console.number(error)} on the {part} data"
        axes.set_title(title, parse_math=False, fontfamily=families)
        axes.set(xlabel="true", ylabel="predicted", aspect="equal")
        axes.locator_params(nbins=5)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _labels(names: Sequence[str], fallbacks: Sequence[str]) -> tuple[list[str], list[str]]:
    """Short names, and the fonts that draw them. One that no font can draw gets its fallback."""
    from matplotlib import font_manager

    labels = [_shortened(printable(name)) for name in names]
    missing, families = set("".join(labels)), []
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    upright = (each for each in font_manager.fontManager.ttflist if each.style == "normal")
    installed = sorted({each.name: each.fname for each in upright if each.weight == 400}.items())
    for family, file in [(default.family_name, default.fname), *installed]:
        if missing and not family.startswith(("Last Resort", "cm", "STIX")):
            with suppress(OSError, RuntimeError):  # it may have been uninstalled since
                font = font_manager.get_font(file)
                if drawn := {each for each in missing if font.get_char_index(ord(each))}:
                    missing -= drawn
                    families.append(family)
    if missing:
        example = next(label for label in labels if missing & set(label))
        console.say(f"no installed font can draw names such as {example}; the picture numbers them")
    pairs = zip(labels, fallbacks, strict=True)
    readable = [fallback if missing & set(label) else label for label, fallback in pairs]
    return readable, list(dict.fromkeys([default.family_name, *families]))


def _shortened(name: str) -> str:
    """Without its middle, since long names often differ only at one end."""
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half - 1]}\u2026{name[-half:]}"
