"""`--against`: reads the report of the run that failed."""

from __future__ import annotations

from pathlib import Path

from inplace_magic.bad_file import BadFile
from inplace_magic.diagnose.comparison import Baseline
from inplace_magic.output.stored import read_report
from inplace_magic.report import ReportError


def read_baseline(name: str) -> Baseline:
    """Raises `BadFile` now, before a run that could not be compared."""
    try:
        baseline = Baseline.of(read_report(Path(name).expanduser()))
    except OSError as error:
        raise BadFile(f"cannot read {name}: {error.strerror}") from None
    except ReportError as error:
        raise BadFile(f"cannot compare with {name}: {error}") from None
    if baseline is None:
        raise BadFile(
            f"cannot compare with {name}: it has no flows, since no backward of that run reached a "
            "parameter that has a name, or an older version wrote it. Run the failing program "
            "again with --json"
        )
    return baseline
