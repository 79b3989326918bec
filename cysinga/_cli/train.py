"""Train a net on a folder of images, a table, arrays or a text. The model, its history and a
checkpoint are saved after every epoch. The defaults depend on the model and the data."""

import argparse
import io
import math
import warnings
from argparse import ArgumentTypeError
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from cysinga import callback
from cysinga._cli import configuration, console, options
from cysinga._cli.folder import RunFolder
from cysinga._cli.plan import Plan, make_plan
from cysinga._cli.problem import count
from cysinga._cli.recipes import RECIPES
from cysinga._cli.saved import is_published, model_file
from cysinga._cli.settings import Settings
from cysinga._cli.tasks.modalities import AUGMENTATIONS
from cysinga._cli.tasks.targets import Answers, show_report
from cysinga._distributed import process_group
from cysinga._distributed.buckets import Compression
from cysinga._engine.autocast import AUTOCAST_DTYPES
from cysinga._model import History, Model
from cysinga._model.history import save_figure
from cysinga._tabular.model import MONITORED
from cysinga._utils import system
from cysinga.data._paths import warn

SUMMARY = "train a model and save it"


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    add, integer = parser.add_argument, options.integer
    add(
        "model",
        nargs="?",
        type=_model,
        metavar="MODEL",
        help=f"{', '.join(RECIPES)}, or a .toml or .json file of layers (default: convnet for "
        "images, tabular for a table, mlp for arrays of rows, lstm for text)",
    )
    add(
        "--data",
        metavar="PATH",
        help="a folder of images or texts by class, a CSV or Parquet table, a text, or NumPy, IDX "
        "or CIFAR files; cifar10, to download that once; or digits, which come with cysinga "
        "(default)",
    )
    add(
        "--epochs", type=integer(1), metavar="N", help="scales the recipe's schedule to this length"
    )
    add("--lr", type=options.positive, metavar="X", help="the highest learning rate")
    add("--batch-size", type=integer(1), metavar="N", help="samples per step")
    add("--seed", type=integer(0), metavar="N", help="(default: 0)")
    options.add_device(parser)
    add(
        "--mixed-precision",
        choices=AUTOCAST_DTYPES,
        help="train with activations of 16 bits, which is quicker on a GPU",
    )
    add(
        "--validation",
        type=_validation,
        metavar="F",
        help="the fraction to hold out, or the path of other data (default: the data's test "
        "part, or else 0.2)",
    )
    add(
        "--patience",
        type=integer(1),
        metavar="N",
        help="stop after N epochs without a lower validation loss, and keep the best model",
    )
    add(
        "--class-weight",
        type=_class_weight,
        metavar="LIST",
        help="how much each class counts in the loss: balanced, or such as fraud=20,refund=2",
    )
    add("--sample-weight", metavar="COLUMN", help="the column that says how much each row counts")
    add("--image-size", type=_image_size, metavar="N", help="a side, or HEIGHTxWIDTH")
    add(
        "--augment",
        type=_augmentations,
        metavar="LIST",
        help=f"any of {','.join(AUGMENTATIONS)}, or none",
    )
    add(
        "--weights",
        metavar="NAME",
        help="fine-tune a pretrained model, by its name on the Hugging Face hub or its folder; or "
        "a cysinga model, or PyTorch's safetensors",
    )
    add(
        "--lora",
        nargs="?",
        type=integer(1),
        const=8,
        metavar="RANK",
        help="fine-tune a pretrained model through low-rank adapters (default rank: 8)",
    )
    add("--freeze", action="store_const", const=True, help="fine-tune only the classifier")
    add(
        "--compress",
        type=_compression,
        metavar="LIST",
        help="under mpiexec, send less: float16, top_k=FRACTION or threshold=SIZE, or none",
    )
    add("--out", type=Path, metavar="DIR", help="where to write (default: a new runs/MODEL-N)")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--resume", action="store_true", help="continue the run in --out, with its settings")
    earlier("--overwrite", action="store_true", help="replace an earlier run in --out")
    options.add_reading(parser, targets=True, learns=True)


def run(given: argparse.Namespace) -> None:
    if (group := process_group.current()) is not None:
        asked = {f"the option {name}": it for name, it in vars(given).items() if name != "run"}
        group.require_same("train", asked)
        if group.rank:
            _train_on_other_rank(group)
            return
    is_file = given.model is not None and given.model not in RECIPES
    settings = Settings.of(given, configuration.read(given.model) if is_file else None)
    if given.out is not None:
        folder, plan = RunFolder(given.out.expanduser()), None
    elif given.resume:
        raise ValueError("--resume needs --out, the folder of the run")
    else:
        plan = _broadcast_plan(settings)  # it gives the folder its name
        folder = RunFolder.numbered(plan.name)
    with folder.claimed():
        found, weights = folder.results(), given.overwrite and settings.weights
        if given.resume:
            settings = _resumed(folder, settings)
        elif found and not given.overwrite:
            raise FileExistsError(
                f"{folder.path}: it holds an earlier run's {found[0].name}; add --resume to "
                "continue that, or --overwrite to replace it, or choose another --out"
            )
        elif (
            weights
            and not is_published(weights)
            and model_file(weights).resolve() in map(Path.resolve, found)
        ):
            raise ValueError(f"{folder.path}: the run would replace --weights; give another --out")
        is_resumable = given.resume
        try:
            if not found:  # reading the data takes time, in which it may be killed
                folder.write_settings(settings)
                is_resumable = True
            plan = plan or _broadcast_plan(
                settings, folder.preprocessing() if given.resume else None
            )
            if given.overwrite:
                folder.clear()
                if (exported := folder.model.with_suffix(".onnx")).exists():
                    warn(f"{exported}: it is the earlier model's, until you export again")
            if not folder.checkpoint.exists():
                folder.write_settings(plan.settings)
            is_resumable = True
            _train(plan, folder)
        except BaseException as error:
            # Unlike a mistake in the options, a full disk can be put right.
            was_stopped = isinstance(error, KeyboardInterrupt) or (
                isinstance(error, OSError) and plan is not None
            )
            if was_stopped and is_resumable:
                out = system.command_line([str(folder.path)])
                error.add_note(f"to continue, run: cysinga train --out {out} --resume")
            elif not given.resume and not folder.results():
                folder.clear()
            raise


def _broadcast_plan(settings: Settings, resumed: dict[str, Any] | None = None) -> Plan:
    if (group := process_group.current()) is not None:
        group.broadcast_from_root("the settings", lambda: (settings, resumed))
    return make_plan(settings, resumed)


def _train_on_other_rank(group: process_group.ProcessGroup) -> None:
    """Train as rank 0 says. The folder and the console are its alone."""
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        plan = make_plan(*group.broadcast_from_root("the settings", lambda: (Settings(), None)))
        _fit(plan, callback.KeepBest(), Path("rank 0's checkpoint"))


def _resumed(folder: RunFolder, asked: Settings) -> Settings:
    saved = folder.read_settings()
    if saved is not None:
        return saved.resumed_with(asked, has_trained=folder.checkpoint.exists())
    if folder.results():
        raise FileExistsError(
            f"{folder.path}: it has no run.json, so what it holds cannot be resumed; to train on "
            "from its model, give that as --weights"
        )
    if not asked.given():
        raise FileNotFoundError(f"{folder.path}: there is no run in it to resume")
    return asked  # so that one command can both start a run and continue it


def _fit(
    plan: Plan, best: callback.KeepBest, checkpoint: Path, *more: callback.Callback
) -> History:
    patience = plan.settings.patience
    stopping = [callback.EarlyStopping(patience=patience), best] if patience else []
    return plan.net.fit(
        *plan.source,
        epochs=plan.epochs,
        batch_size=plan.batch_size,
        validation=plan.problem.validation,
        sample_weight=plan.problem.sample_weight,
        callbacks=[*stopping, *more],
        checkpoint=checkpoint,
        resume=True,
    )


def _train(plan: Plan, folder: RunFolder) -> None:
    net, problem, patience = plan.net, plan.problem, plan.settings.patience
    best = callback.KeepBest()
    console.say(f"writing to {folder.path}")
    history = _fit(plan, best, folder.checkpoint, _Writer(folder, plan, best))
    folder.write_results(net, history, plan.description)
    answers = Answers(net, problem.validation or problem.train)
    _draw(plan, history, answers, folder)
    if problem.test is not None:
        console.say(f"test, on {count(problem.test)}: {_formatted(net.evaluate(*problem.test))}")
    record = history[(best.best_epoch or 0) - 1]
    if patience:
        console.say(f"kept the model of epoch {record['epoch']}, whose validation loss is lowest")
    elif MONITORED in record:
        record = min(history, key=lambda record: record[MONITORED])
        console.say(f"kept the model of epoch {record['epoch']}, whose out-of-fold loss is lowest")
    if problem.validation is not None:
        results = {name[4:]: value for name, value in record.items() if name.startswith("val_")}
        console.say(f"validation: {_formatted(results)}")
        if report := problem.task.target.report(answers):
            show_report(report)
    console.say(f"saved as {folder.model}")


def _draw(plan: Plan, history: History, answers: Answers, folder: RunFolder) -> None:
    problem = plan.problem
    role = "training" if problem.validation is None else "validation"
    try:
        history.plot(folder.path / "curves.png")
        if drawn := problem.task.target.picture(answers, role):
            save_figure(drawn[1], folder.path / drawn[0])
    except ImportError as error:
        console.say(f"skipped the pictures, as {error}")


class _Writer(callback.Callback):
    def __init__(self, folder: RunFolder, plan: Plan, best: callback.KeepBest) -> None:
        self._folder, self._plan, self._best = folder, plan, best

    def on_fit_start(self, model: Model) -> None:
        """By now a checkpoint has accepted the data, which may have moved."""
        self._folder.write_settings(self._plan.settings)

    def on_epoch_end(self, model: Model, history: History) -> None:
        record = history[-1]
        if not math.isfinite(record.get("val_loss", 0)):
            raise ValueError(
                f"the validation loss became {record['val_loss']} in epoch {record['epoch']}; "
                "lower --lr"
            )
        self._folder.write_results(model, history, self._plan.description, self._best.weights)


def _formatted(results: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {console.number(value)}" for name, value in results.items())


def _model(text: str) -> str:
    if text in RECIPES or text.lower().endswith(configuration.ENDINGS):
        return text
    hint = "; data go after --data, and trained models after --weights" * Path(text).exists()
    raise ArgumentTypeError(
        f"expected {', '.join(RECIPES)}, or a .toml or .json file, not {text!r}{hint}"
    )


def _validation(text: str) -> float | str:
    with suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    if not Path(text).expanduser().exists():
        raise ArgumentTypeError(f"expected a fraction below 1, or data that exist, not {text!r}")
    return text


def _compression(text: str) -> dict[str, Any]:
    try:
        parts = [] if text == "none" else [part.strip().partition("=") for part in text.split(",")]
        chosen: dict[str, Any] = {
            name: float(value) if sign else True for name, sign, value in parts
        }
        Compression.checked(**chosen)
    except (TypeError, ValueError):
        raise ArgumentTypeError(
            f"expected float16, and one of top_k=FRACTION and threshold=SIZE, or none, not {text!r}"
        ) from None
    return chosen


def _class_weight(text: str) -> str | dict[str, float]:
    if text == "balanced":
        return text
    pairs = [part.rpartition("=") for part in text.split(",")]
    if not all(name for name, _, _ in pairs):
        raise ArgumentTypeError(f"expected balanced, or such as fraud=20,refund=2, not {text!r}")
    return {name.strip(): options.positive(weight) for name, _, weight in pairs}


def _image_size(text: str) -> list[int]:
    sides = options.lengths(text)
    if len(sides) > 2:
        raise ArgumentTypeError(f"expected a side, or HEIGHTxWIDTH, not {text!r}")
    return [sides[0], sides[-1]]


def _augmentations(text: str) -> list[str]:
    names = set() if text == "none" else {name.strip() for name in text.split(",")}
    if names - AUGMENTATIONS.keys():
        raise ArgumentTypeError(f"expected any of {','.join(AUGMENTATIONS)}, or none, not {text!r}")
    return [name for name in AUGMENTATIONS if name in names]
