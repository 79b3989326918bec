"""The ``cysinga`` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import cysinga
from cysinga._cli import train

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"cysinga: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _Parser(prog="cysinga", description="Train neural networks.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cysinga {cysinga.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # No abbreviations: any new option could change what one means.
    train.declare(
        commands.add_parser(
            "train", help="train a model and save it", description=train.__doc__, allow_abbrev=False
        )
    )
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Keep Python's last flush from complaining too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, TypeError, IndexError, MemoryError, RuntimeError) as error:
        return _fail(str(error) or type(error).__name__)
    return 0


def _fail(message: str, status: int = 1) -> int:
    print("cysinga:", *message.splitlines(), file=sys.stderr)
    return status
