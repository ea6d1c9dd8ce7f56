"""The command line: `python -m minifuser demo|doctor|cache`."""

import argparse
import sys
from collections.abc import Sequence

from minifuser import demo, doctor
from minifuser.devices import disk_cache
from minifuser.errors import SetupError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m minifuser", description="A fusion compiler for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help="compile, run and check layer norm forward and backward")
    command.add_argument(
        "--shape", type=_size, nargs="+", default=demo.SHAPE, metavar="SIZE", help="default: %(default)s"
    )
    commands.add_parser("doctor", help="check the installation, and name the fix for what is missing")
    command = commands.add_parser("cache", help="show or empty the disk cache of kernels")
    command.add_argument("action", choices=["info", "clear"])
    options = parser.parse_args(arguments)
    try:
        if options.command == "demo":
            return 0 if demo.run(options.shape) else 1
        if options.command == "doctor":
            return 0 if doctor.run() else 1
        if options.action == "clear":
            print(f"deleted {disk_cache.clear()} entries")
        print(disk_cache.summary())
        return 0
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive int, got {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
