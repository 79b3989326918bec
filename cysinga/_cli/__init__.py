"""The ``cysinga`` command."""

import argparse
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from cysinga import __version__
from cysinga._backends.settings import restoring_precision
from cysinga._cli import check, console, evaluate, export, info, predict, train
from cysinga._distributed import process_group
from cysinga._utils import system
from cysinga._utils.launchers import launch_of
from cysinga._utils.progress import discard_output

_REPORTED = (ValueError, TypeError, IndexError, OverflowError, RuntimeError, ImportError, Warning)


class _Terminated(KeyboardInterrupt):
    """SIGTERM or Ctrl-Break, which ends a command as Ctrl-C does."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new option could change what one means

    def error(self, message: str) -> NoReturn:
        console.print_error(f"{message} (see {self.prog} --help)")
        self.exit(2)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    options = _parsed(arguments)
    launch = launch_of()
    # The ranks of mpiexec are one program, whereas a task of srun may have work of its own.
    if options.command != "train" and launch and launch.rank and launch.launcher != "srun":
        reason = f"only train is shared among ranks; {options.command} runs on rank 0"
        console.print_error(f"rank {launch.rank}: {reason}")
        return 0
    try:
        with console.attached(), restoring_precision(), _reporting_termination():
            options.run(options)
    except _Terminated as request:
        return _fail(request, "terminated", 128 + signal.SIGTERM)
    except KeyboardInterrupt as interrupt:
        return _fail(interrupt, "interrupted", 130)
    except BrokenPipeError:
        discard_output(sys.stdout)  # the reader has gone, as with `| head`
        return 141
    except OSError as error:
        return _fail(error, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError as error:
        return _fail(error, f"{str(error) or 'out of memory'}; try a smaller --batch-size")
    except _REPORTED as error:
        return _fail(error, str(error) or type(error).__name__)
    return 0


@contextmanager
def _reporting_termination() -> Iterator[None]:
    def terminate(*_: object) -> NoReturn:
        raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(system.TERMINATE) != signal.SIG_DFL:
        yield
        return
    signal.signal(system.TERMINATE, terminate)
    try:
        yield
    finally:
        signal.signal(system.TERMINATE, signal.SIG_DFL)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cysinga", description="Train neural networks, and use them.")
    parser.add_argument("--version", action="version", version=f"cysinga {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for module in (train, evaluate, predict, info, export, check):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.SUMMARY, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.declare(command)
    return parser


def _parsed(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(options, "inputs") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no more inputs once an option has come between them and the model
        options.inputs += rest
    return options


def _fail(error: BaseException, message: str, status: int = 1) -> int:
    message = "; ".join([message, *getattr(error, "__notes__", ())])
    if (group := process_group.joined()) is not None:
        message = f"rank {group.rank}: {message}" if group.rank else message
        group.abort_after(lambda: console.print_error(message), status)
    console.print_error(message)
    return status
