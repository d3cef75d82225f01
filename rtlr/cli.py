"""The `rtlr` command."""

import argparse
import importlib
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rtlr._util import files
from rtlr.export.models import export_model
from rtlr.forecast.predict import predict_file
from rtlr.runner.compare import compare_runs
from rtlr.runner.config.draft import write_draft
from rtlr.runner.config.parts import check_read_options
from rtlr.runner.config.settings import parse_override
from rtlr.runner.experiment import run_experiment
from rtlr.runner.jobs.cache import keep_compiled_code
from rtlr.runner.plan.plan import importing_from
from rtlr.runner.results.results import FORMATS, Results
from rtlr.stream.command import run_stream
from rtlr.tables.spreadsheet import write_csv


def _run(arguments: argparse.Namespace) -> None:
    overrides = dict(map(parse_override, arguments.set))
    results = run_experiment(
        arguments.config, arguments.out, overrides, progress=not arguments.quiet
    )
    print(f"{results}\nTables and plots are in {results.folder}")


def _compare(arguments: argparse.Namespace) -> None:
    overrides = dict(map(parse_override, arguments.set))
    alignment, folder = compare_runs(
        arguments.config, arguments.out, overrides, arguments.run, arguments.steps
    )
    print(f"{alignment}\nTables and plots are in {folder}")


def _plot(arguments: argparse.Namespace) -> None:
    results = Results.load(arguments.folder)
    results.write(arguments.format, arguments.width)
    print(f"{results}\nTables and plots are in {results.folder}")


def _predict(arguments: argparse.Namespace) -> None:
    out = arguments.out or Path(f"{arguments.file.stem}-predictions.csv")
    if out.is_file() and any(map(out.samefile, (arguments.file, arguments.model))):
        raise ValueError(f"--out: {out} is being read, and would be lost")
    read = dict(map(parse_override, arguments.read))
    check_read_options(read, "--read", also_known=("missing", "order", "time", "day_first"))
    with _with_modules(arguments.modules):
        columns = _columns(arguments.columns)
        predictions = predict_file(
            arguments.model, arguments.file, columns, free_run=arguments.free_run, **read
        )
    write_csv(out, predictions)
    if not files.is_standard_output(out):
        print(f"Wrote {len(predictions):,} predictions to {out}")


def _stream(arguments: argparse.Namespace) -> None:
    overrides = dict(map(parse_override, arguments.set))
    paths = arguments.model, arguments.state, arguments.source, arguments.out
    with _with_modules(arguments.modules):
        run_stream(*paths, follow=arguments.follow, overrides=overrides, format=arguments.format)


def _export(arguments: argparse.Namespace) -> None:
    given, overrides = (
        (arguments.model, arguments.out, arguments.name),
        dict(map(parse_override, arguments.set)),
    )
    with _with_modules(arguments.modules):
        header, source, size = export_model(*given, frozen=arguments.frozen, overrides=overrides)
    print(f"Wrote {header} and {source}. The state needs {size:,} bytes of RAM.")


def _new(arguments: argparse.Namespace) -> None:
    out = arguments.out or Path(f"{arguments.file.stem}.toml")
    overrides = dict(map(parse_override, arguments.set))
    inputs, targets = _columns(arguments.inputs), _columns(arguments.targets)
    write_draft(arguments.file, out, targets, overrides, inputs, arguments.simulate)
    if not files.is_standard_output(out):
        print(f"Wrote {out}. Read it, and then: rtlr run {shlex.quote(str(out))}")


def _columns(typed: list[str] | None) -> list[str | int] | None:
    return None if typed is None else [int(c) if c.isdecimal() else c for c in typed]


@contextmanager
def _with_modules(modules: list[str]) -> Iterator[None]:
    with importing_from(Path.cwd()):
        for module in modules:
            importlib.import_module(module)
        yield


def _with_each_set(argv: Sequence[str]) -> list[str]:
    """Lets one --set take several KEY=VALUE, and still be followed by the config."""
    words: list[str] = []
    for word in argv:
        if (
            words[-2:-1] == ["--set"]
            and re.match(r"[\w.][\w.-]*=", word)
            and not Path(word).is_file()
        ):
            words.append("--set")
        words.append(word)
    return words


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rtlr", description="Recurrent learning experiments.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    settings = argparse.ArgumentParser(add_help=False)
    settings.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set one or more dotted keys of a config",
    )
    model = argparse.ArgumentParser(add_help=False)
    model.add_argument(
        "model", type=Path, help="such as runs/CONFIG/models/RUN-seed0.npz, or a stream's state"
    )
    model.add_argument(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="a module that defines a layer of the model",
    )
    config = argparse.ArgumentParser(add_help=False, parents=[settings])
    config.add_argument("config", type=Path, help="a TOML file")
    config.add_argument(
        "--out", type=Path, metavar="DIR", help="default: in runs/, named after the config"
    )

    new = commands.add_parser("new", parents=[settings], help="write a config for a file of data")
    new.add_argument("file", type=Path)
    new.add_argument("--out", type=Path, metavar="TOML", help="default: FILE.toml, in this folder")
    new.add_argument("--targets", nargs="+", help="the columns to forecast, by name or position")
    new.add_argument("--inputs", nargs="+", help="the columns to read; default: all measurements")
    new.add_argument(
        "--simulate", action="store_true", help="model a plant's outputs from its inputs alone"
    )
    new.set_defaults(command=_new)

    run = commands.add_parser(
        "run", parents=[config], help="train and score a config, or resume it"
    )
    run.add_argument("--quiet", action="store_true", help="show no progress bar")
    run.set_defaults(command=_run)

    compare = commands.add_parser(
        "compare", parents=[config], help="compare a config's methods with the exact gradient"
    )
    compare.add_argument("--run", help="the run that trains, while the others ride along")
    compare.add_argument("--steps", type=int, default=5000, help="default: 5000")
    compare.set_defaults(command=_compare)

    plot = commands.add_parser("plot", help="redraw a folder's tables and plots")
    plot.add_argument("folder", type=Path)
    plot.add_argument("--format", choices=FORMATS, default="png", help="default: png")
    plot.add_argument(
        "--width", type=float, metavar="INCHES", help="default: a paper's column for pdf and svg"
    )
    plot.set_defaults(command=_plot)

    predict = commands.add_parser("predict", parents=[model], help="apply a saved model to a file")
    predict.add_argument("file", type=Path)
    predict.add_argument("--out", type=Path, metavar="CSV", help="default: FILE-predictions.csv")
    predict.add_argument("--columns", nargs="+", help="the input columns, by name or position")
    predict.add_argument(
        "--read", action="append", default=[], metavar="KEY=VALUE", help="an option of read_table"
    )
    predict.add_argument(
        "--free-run",
        action="store_true",
        help="read measured targets only during the model's warm-up",
    )
    predict.set_defaults(command=_predict)

    stream = commands.add_parser(
        "stream",
        parents=[model, settings],
        help="forecast from each row as it comes, and go on learning",
        epilog="A model that does not say how it learns needs, for example, "
        "--set method=RTRL optimizer.kind=adam optimizer.learning_rate=0.001",
    )
    stream.add_argument(
        "--state", type=Path, required=True, metavar="FILE", help="made, or taken up if it is there"
    )
    stream.add_argument(
        "--from", type=Path, dest="source", metavar="FILE", help="default: standard input"
    )
    stream.add_argument("--follow", action="store_true", help="wait for the file to grow")
    stream.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    stream.add_argument(
        "--format", choices=("csv", "jsonl"), help="in and out; default: by the source's name"
    )
    stream.set_defaults(command=_stream)

    export = commands.add_parser(
        "export", parents=[model, settings], help="write a model's forecast step as C"
    )
    export.add_argument("--out", type=Path, required=True, metavar="DIR")
    export.add_argument("--name", default="model", help="of the files and the functions")
    export.add_argument("--frozen", action="store_true", help="only forecast, and do not learn")
    export.set_defaults(command=_export)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(_with_each_set(sys.argv[1:] if argv is None else argv))
    keep_compiled_code()
    try:
        arguments.command(arguments)
    except (ValueError, OSError, ImportError) as error:
        print(f"rtlr: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("rtlr: stopped. The same command goes on from the last checkpoint.", file=sys.stderr)
        return 130
    return 0
