"""`--against`: reads the report of the run that failed."""

from __future__ import annotations

import json
from pathlib import Path

from inplace_magic.bad_file import BadFile
from inplace_magic.diagnose.comparison import Baseline
from inplace_magic.report import Report, ReportError


def read_baseline(name: str) -> Baseline:
    """Raises `BadFile` now, before a run that could not be compared."""
    try:
        data = json.loads(Path(name).expanduser().read_bytes())
        report = Report.from_dict(data)
    except OSError as error:
        raise BadFile(f"cannot read {name}: {error.strerror}") from None
    except ReportError as error:
        raise BadFile(f"cannot compare with {name}: {error}") from None
    except (ValueError, RecursionError):
        raise BadFile(f"cannot compare with {name}: it is damaged, or is not JSON") from None
    baseline = Baseline.of(report)
    if baseline is None:
        why = "no backward of that run reached a parameter that has a name"
        if "flows" not in data:
            why = "an older version wrote it. Run the failing program again with --json"
        raise BadFile(f"cannot compare with {name}: it has no flows, since {why}")
    return baseline
