"""The `hitfast` command. Each command imports torch only once it runs, so that `--help` answers at once."""

import atexit
import gc
import io
import logging
import sys

import typer

from hitfast.cli.bench import bench
from hitfast.cli.demo import demo
from hitfast.cli.doctor import doctor
from hitfast.cli.evaluate import evaluate
from hitfast.cli.export import export
from hitfast.cli.extend import extend
from hitfast.cli.inspect import inspect
from hitfast.cli.interpolate import interpolate, style
from hitfast.cli.mask_options import spread_classes
from hitfast.cli.plot import plot
from hitfast.cli.toy_data import toy_data
from hitfast.cli.train import train
from hitfast.cli.train_objects import train_objects
from hitfast.cli.translate import translate
from hitfast.console import ConsoleHandler, report_error
from hitfast.errors import InputError, TrainingDiverged

_OBJECTS_A_COLLECTION = 20_000  # at the usual 700, a start spends half a second searching what it has imported

app = typer.Typer(
    help="Train and run unpaired image-to-image translation, over a tree of categories or of masked objects.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_FIRST_STEPS = demo, toy_data, inspect, train, train_objects, translate
for command in (*_FIRST_STEPS, style, interpolate, evaluate, plot, extend, export, bench, doctor):
    app.command()(command)


def main() -> None:
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)  # or leaving takes another half second, to collect torch's modules
    if isinstance(sys.stdout, io.TextIOWrapper):  # a tree's box characters must survive a terminal without UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("hitfast").handlers = [ConsoleHandler()]
    try:
        app(spread_classes(sys.argv[1:]), prog_name="hitfast")
    except (InputError, TrainingDiverged) as error:
        report_error(error)
        sys.exit(1)
    except RuntimeError as error:
        import torch

        if not isinstance(error, torch.OutOfMemoryError):
            raise
        report_error(
            "the GPU is out of memory; train with a lower --batch-size or --size, or translate without --native"
        )
        sys.exit(1)
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}" if error.filename else error)
        sys.exit(1)
