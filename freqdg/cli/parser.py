import argparse
from importlib.metadata import version
from pathlib import Path
from typing import Any

from freqdg.ops.dispatch import BACKENDS

_DATA = "a folder, a CSV or JSON manifest, a Parquet file or hf:OWNER/NAME"


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        if "--recipe" not in self._option_string_actions:
            return super().format_help()
        from freqdg.cli.keys import listed_keys  # it loads timm

        return super().format_help() + listed_keys()


def _add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")


def _column(text: str) -> tuple[str, str]:
    column, _, name = text.partition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not written as label=NAME")
    return column, name


def _add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where the data could be read in several ways")
    group.add_argument("--layout", choices=("auto", "folders"), help="folders: pass over every table and list")
    group.add_argument("--lists", nargs="+", metavar="PATTERN", help="the split lists to read, or their folder")
    group.add_argument(
        "--columns", nargs="+", type=_column, metavar="COLUMN=NAME", help="a table's path, label, domain or split"
    )


def _add_training(parser: argparse.ArgumentParser, many: bool) -> None:
    def axis(name: str, help: str, **options: Any) -> None:
        if many:
            parser.add_argument(name, f"{name}s", nargs="+", action="extend", help=help, **options)
        else:
            parser.add_argument(name, help=help, **options)

    parser.add_argument("--data", metavar="PATH", help=f"{_DATA} (default: built-in demonstration digits)")
    axis("--target", "the domain to leave out" + " (default: each in turn)" * many, metavar="DOMAIN")
    parser.add_argument("--sources", nargs="+", metavar="DOMAIN", help="train on these; every other is a target")
    axis("--method", "ours, or package.module:Class (default: the recipe's, or one for the backbone)", metavar="NAME")
    axis("--seed", f"default: {'0 1 2' if many else '0'}", type=int, metavar="N")
    parser.add_argument("--backbone", metavar="NAME", help="a timm model, or famlp_b, famlp_digits, digits_cnn, ...")
    parser.add_argument("--init-from", metavar="RUN", help="fine-tune this run's whole model")
    parser.add_argument("--recipe", metavar="NAME|FILE", help="a named recipe or a TOML file; flags override it")
    parser.add_argument("--steps", type=int, metavar="N")
    parser.add_argument("--image-size", type=int, metavar="N")
    parser.add_argument("--batch-size", type=int, metavar="N", help="over all domains and processes")
    parser.add_argument("--backend", choices=BACKENDS)
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="any key of a recipe"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a folder under runs/")
    _add_device(parser)
    _add_reading(parser)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="freqdg", description="Fused frequency-domain kernels, FAMLP and FFDI.")
    parser.add_argument("--version", action="version", version=f"freqdg {version('freqdg')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(module=module)
        return sub

    train = command("train", "training", "train on some domains and score the others; the same command resumes")
    _add_training(train, many=False)
    sweep = command("sweep", "training", "train every target, seed and method, then print the table")
    _add_training(sweep, many=True)
    sweep.add_argument(
        "--variant",
        nargs="+",
        action="append",
        metavar="KEY=VALUE",
        help="one row's own settings; repeat it for more rows",
    )
    sweep.add_argument(
        "--search",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=RANGE",
        help="draw it at random from uniform(LOW,HIGH), log(LOW,HIGH) or [A,B,...]; source validation picks",
    )
    sweep.add_argument("--trials", type=int, metavar="N", help="of a search, for each target and seed (default: 20)")
    sweep.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at once on each device (default: 1)")

    report = command("report", "reporting", "tabulate runs: mean ± deviation over seeds")
    report.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    report.add_argument("--format", choices=("terminal", "markdown", "latex", "csv"), default="terminal")
    shown = report.add_mutually_exclusive_group()
    shown.add_argument("--validation", action="store_true", help="source validation accuracy, for choosing settings")
    shown.add_argument("--last", action="store_true", help="the last weights' accuracy, not the selected ones'")

    analyze = command("analyze", "analysis", "draw a run's curves, confusion matrix, filters and augmentations")
    analyze.add_argument("run", type=Path, metavar="RUN", help="or a folder of runs, whose curves are overlaid")
    analyze.add_argument("--format", choices=("png", "pdf", "svg"), default="png")
    analyze.add_argument("--width", type=float, metavar="INCHES", help="in print (default for pdf and svg: 3.25)")
    analyze.add_argument("--data", metavar="PATH", help=f"{_DATA} (default: the run's own)")
    analyze.add_argument("--images", type=int, default=64, metavar="N", help="per domain, for spectra (default: 64)")
    analyze.add_argument("--out", type=Path, metavar="DIR", help="default: RUN/analysis")

    evaluate = command("eval", "inference", "score a run's model on each domain of a data set")
    evaluate.add_argument("run", type=Path, metavar="RUN")
    evaluate.add_argument("--data", required=True, metavar="PATH", help=_DATA)
    evaluate.add_argument("--target", metavar="DOMAIN", help="only this domain")
    evaluate.add_argument(
        "--skip-unreadable", action="store_true", help="name unreadable images and go on without them"
    )
    predict = command("predict", "inference", "classify images with a run's model")
    predict.add_argument("run", type=Path, metavar="RUN")
    predict.add_argument("images", nargs="+", type=Path, metavar="IMAGES", help="files or folders")
    predict.add_argument("--top", type=int, default=1, metavar="K", help="the K likeliest classes (default: 1)")
    formats = predict.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print CSV")

    data = command("data", "datasets", "show the domains, classes and splits found, and what was ignored")
    data.add_argument("path", metavar="PATH", help=_DATA)
    check = command("check", "kernels", "compare each kernel with its reference on this machine, and time both")
    export = command("export", "exporting", "write a run's model as a file that needs no freqdg, and check it")
    export.add_argument("run", type=Path, metavar="RUN")
    export.add_argument("--format", choices=("onnx", "pt2"), help="default: by --out's ending")
    export.add_argument("--out", type=Path, required=True, metavar="FILE")

    bench = command("bench", "benchmarks", "time an op at your shape, or a recipe's training step, beside PyTorch")
    bench.add_argument("op", nargs="?", metavar="OP", help="such as spectral_filter, low_rank_project or AmplitudeMix")
    bench.add_argument("--shape", nargs="+", type=int, metavar="N", help="of the op's first input")
    bench.add_argument("--dtype", choices=("float32", "bfloat16", "float16", "complex64"), help="default: float32")
    bench.add_argument("--recipe", metavar="NAME|FILE", help="time its training step instead")
    bench.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="the op's, such as dim=1 or rank=16; or the recipe's",
    )
    bench.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    for sub in (analyze, evaluate, predict, check, bench):
        _add_device(sub)
    for sub in (evaluate, data):
        _add_reading(sub)
    for place in (evaluate, formats, data, bench):
        place.add_argument("--json", action="store_true", help="print JSON")
    for sub in (train, sweep, analyze, evaluate, predict, export):
        summary = "a module of yours that defines a method or registers a backbone"
        sub.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=summary)
    return parser
