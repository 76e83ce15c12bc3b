"""The flags that the magic and the command line share."""

from __future__ import annotations

import argparse

from inplace_magic.options import Options

SWITCHES = {
    "--deep": "Compare the contents of every saved tensor. Slower, and finds writes made "
    "outside torch, such as through NumPy.",
    "--keep-going": "Do not stop at a spoiled tensor: run on with the true gradients and report "
    "every write. Keeps a copy of each saved tensor.",
    "--eager": "Run compiled code uncompiled, so that a write inside torch.compile gets its line.",
}
IGNORE_HELP = "Accept the silent writes that this Python module makes as deliberate. Repeatable."


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    for flag, text in SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=text)
    parser.add_argument(
        "--ignore", action="append", type=module_name, metavar="MODULE", help=IGNORE_HELP
    )
    parser.add_argument("--html", metavar="FILE", help="Write the report as one web page.")
    parser.add_argument("--json", metavar="FILE", help="Write the report as JSON.")


def module_name(text: str) -> str:
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a module's name, such as package.ema")
    return text


def options_from(flags: argparse.Namespace) -> Options:
    return Options(flags.deep, flags.keep_going, flags.eager, tuple(flags.ignore or ()))
