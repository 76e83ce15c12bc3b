"""The magic's arguments, and the help that is built from them."""

import argparse
import functools
import os
import re
import shlex

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

from inplace_magic.errors import BadFile
from inplace_magic.options import Options, add_flags
from inplace_magic.run.files import ReportFiles, add_file_flags

DESCRIPTION = """\
Run the cell, and name the line whose in-place write breaks its backward pass.

The cell gives the same values and the same exceptions as without the magic.
Only --keep-going and --eager change what it does.

%%autograd_check [flags]       check this cell
%autograd_check on [flags]     check every cell, and speak only when there is an error
%autograd_check off            stop checking every cell

inplace_magic.last_report() returns the latest report. To accept a deliberate
silent write or cut, end its line with the comment `# autograd-check: ignore`.
"""


class MagicFlags(argparse.Namespace):
    """What the magic's line asks for."""

    options: Options
    files: ReportFiles
    verify: bool
    allow_effects: bool  # for the widget's Verify button too
    static: bool
    quiet: bool
    output: bool


def parse(line: str) -> MagicFlags:
    """Raises `UsageError`, which IPython shows as one line."""
    try:
        words = shlex.split(re.sub(r"(^|\s)#.*", "", line), posix=os.name != "nt")
        flags = _parser().parse_args([word.strip('"') for word in words], MagicFlags())
        flags.files = ReportFiles.checked(flags.html, flags.json)
    except BadFile as error:
        raise UsageError(str(error)) from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{error} (`%%autograd_check?` lists the flags)") from None
    flags.options = Options.from_flags(flags)
    return flags


def help_text() -> str:
    # IPython's formatter puts one `%` before the name.
    return _parser().format_help().replace("%autograd_check", "%%autograd_check", 1)


def _parser() -> MagicArgumentParser:
    parser = MagicArgumentParser("autograd_check", description=DESCRIPTION)
    parser.allow_abbrev = False  # an abbreviation would break when a flag is added
    add_flags(parser.add_argument)
    add_file_flags(parser)
    add_switch = functools.partial(parser.add_argument, action="store_true")
    add_switch(
        "--static",
        help="Show the text and the picture with no widget, for a notebook that goes to GitHub.",
    )
    add_switch("-q", "--quiet", help="Show nothing when there is no finding.")
    add_switch("-o", "--output", help="Return the report as the cell's value.")
    return parser
