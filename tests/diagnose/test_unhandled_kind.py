"""A new kind of fault cannot be forgotten in the traits, or in `kinds/`."""

import subprocess
import sys
from pathlib import Path

import pytest

import inplace_magic

PACKAGE = Path(inplace_magic.__file__).parent
# A file, a piece of it, and what a new kind makes of that.
ADDITIONS = [
    ("trace.py", "\nFault = ", "\nclass NewFault: ...\nFault = NewFault | "),
    ("report.py", "\nKind = Literal[", '\nKind = Literal["new", '),
]


@pytest.mark.slow
def test_a_kind_that_is_not_handled_is_a_type_error(tmp_path):
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={tmp_path}"]
    command += ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    for path, old, new in ADDITIONS:
        text = (PACKAGE / path).read_text()
        assert old in text
        shadow = tmp_path / f"shadow_{path}"  # mypy reads it in place of the file
        shadow.write_text(text.replace(old, new))
        command += ["--shadow-file", f"inplace_magic/{path}", str(shadow)]
    command += ["inplace_magic/report.py", "inplace_magic/kinds/__init__.py"]
    printed = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    errors = [line for line in printed.splitlines() if '"assert_never"' in line]
    assert any("kinds" in line and "NewFault" in line for line in errors), printed
    assert any("report.py" in line and "new" in line for line in errors), printed
