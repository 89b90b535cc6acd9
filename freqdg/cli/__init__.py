"""The `freqdg` command. Each subcommand's module is imported only when it runs."""

import sys
from collections.abc import Sequence
from importlib import import_module

from freqdg.cli.parser import build_parser
from freqdg.errors import explanation


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        for module in getattr(args, "imports", None) or ():
            import_module("freqdg.training.methods").import_users(module)
        return getattr(import_module(f"freqdg.cli.{args.module}"), args.command)(args)
    except Exception as error:
        print(f"freqdg {args.command}: {explanation(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"freqdg {args.command}: interrupted", file=sys.stderr)
        return 130
