"""The record of a run, and its learning curves."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cysinga._utils.extras import imported
from cysinga._utils.files import write_atomically
from cysinga._utils.tables import html_table

_MOST_COLUMNS = 3
_MOST_MARKERS = 40
_MOST_ROWS = 30


class History(list[dict[str, float]]):
    """What `fit` returns: a list with a dict for each epoch.

    The keys are `epoch`, `lr`, `loss`, each metric's name, and `seconds`. With validation data,
    the loss and the metrics also come with ``val_`` in front.

    Example:
        >>> x = np.ones((8, 2), np.float32)
        >>> net = cs.FeedForwardNet([layer.Linear(2)])
        >>> net = net.compile(opt.SGD(lr=opt.Step(0.1, gamma=0.5, epochs=1)), loss.MSE())
        >>> history = net.fit(x, x, epochs=3, verbose=False)
        >>> [(record["epoch"], record["lr"]) for record in history]
        [(1, 0.1), (2, 0.05), (3, 0.025)]
    """

    if not TYPE_CHECKING:  # a type checker is best left with the list's own

        def __getitem__(self, index):
            if isinstance(index, str):
                raise TypeError(
                    f"a History is a list of epochs; write [epoch[{index!r}] for epoch in history]"
                )
            return super().__getitem__(index)

    def _repr_html_(self) -> str | None:
        """Of a long run, evenly spaced epochs and the last."""
        if not self:
            return None
        names = list(dict.fromkeys(name for record in self for name in record))
        shown = self[:: -(len(self) // _MOST_ROWS + 1)][::-1]
        rows = [[f"{record[it]:.4g}" if it in record else "" for it in names] for record in shown]
        return html_table([names, *rows])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the loss, each metric and the learning rate, and return matplotlib's Figure.

        With a `path`, such as "curves.png", it is saved there. Without one it is pyplot's, so a
        notebook or ``pyplot.show()`` displays it.
        """
        if not self:
            raise ValueError("plot: the history has no epochs")
        keys = (key.removeprefix("val_") for record in self for key in record)
        names = [name for name in dict.fromkeys(keys) if name not in ("epoch", "lr", "seconds")]
        names.append("lr")
        columns = min(len(names), _MOST_COLUMNS)
        rows = -(-len(names) // columns)
        figure = new_figure((4 * columns, 3.2 * rows), shown=path is None)
        for index, name in enumerate(names, 1):
            self._draw(figure.add_subplot(rows, columns, index), name)
        if path is not None:
            save_figure(figure, path)
        return figure

    def _draw(self, axes: Any, name: str) -> None:
        from matplotlib.ticker import MaxNLocator

        marker = "o" if len(self) <= _MOST_MARKERS else None
        for key, label, colour in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
            if points := [(record["epoch"], record[key]) for record in self if key in record]:
                epochs, values = zip(*points, strict=True)
                axes.plot(epochs, values, label=label, color=colour, marker=marker, markersize=3)
        axes.set_title("learning rate" if name == "lr" else name, parse_math=False)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)


def new_figure(inches: tuple[float, float], *, shown: bool = False) -> Any:
    """An empty Figure. Only one that is to be `shown` involves pyplot and a display."""
    figures = imported("matplotlib.figure", "plot", "a plot")
    if not shown:
        return figures.Figure(figsize=inches, layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=inches, layout="constrained")


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=Path(path).suffix[1:] or "png", dpi=120)
    write_atomically(path, picture.getvalue())
