"""The `steelkit` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from mlx_steelkit import __version__
from mlx_steelkit.cli import bench, demo, doctor, emit, explain, include_dir, lm, profile, tune
from mlx_steelkit.cli.terminal import Terminal

# Each has configure(parser), and run(arguments, terminal), which returns what --json prints.
_COMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "explain": explain,
    "emit": emit,
    "profile": profile,
    "bench": bench,
    "tune": tune,
    "include-dir": include_dir,
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 on success, 1 on failure and 2 for a bad command line."""
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        print(end="", flush=True)  # so that a closed pipe is met here, and not at exit
        return status
    except BrokenPipeError:
        # The reader has gone. Keep the interpreter's last flush from raising again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str]) -> int:
    if argv[:1] == ["lm"]:  # whose flags are mlx-lm's
        return lm.main(argv[1:])
    parser, commands = _parsers()
    if argv and argv[0] in commands:  # only this way may flags stand between optional arguments
        parser = commands[argv[0]]
        arguments = parser.parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    else:
        arguments = parser.parse_args(argv)
    terminal = Terminal(quiet=arguments.json)
    try:
        report = {"ok": True} | _COMMANDS[arguments.command].run(arguments, terminal)
    except argparse.ArgumentError as error:
        parser.error(str(error))
    except BrokenPipeError:
        raise
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"steelkit {arguments.command}: {error}", file=sys.stderr)
        report = {"ok": False, "error": str(error)}
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 0 if report["ok"] else 1


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="steelkit",
        description="Run models on mlx_steelkit, and inspect, check, time and tune its kernels.",
    )
    parser.add_argument("--version", action="version", version=f"steelkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__ or ""
        command = commands.add_parser(
            name, help=text.partition("\n")[0], description=text, allow_abbrev=False
        )
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print one JSON object instead")
    commands.add_parser("lm", help=lm.__doc__.partition("\n")[0])
    return parser, commands.choices
