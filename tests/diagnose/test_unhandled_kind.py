"""A new kind of fault cannot be forgotten in the traits, in diagnose or in fixes."""

import subprocess
import sys
from pathlib import Path

import pytest

import inplace_magic

PACKAGE = Path(inplace_magic.__file__).parent


@pytest.mark.slow
def test_a_kind_that_is_not_handled_is_a_type_error(tmp_path):
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={tmp_path}"]
    command += ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    # Each union gets one more member, in a copy that mypy reads in place of the file.
    for path, union, member in [
        ("trace/faults.py", "\nFault = ", "NewFault"),
        ("diagnose/kinds/__init__.py", "\nKindDiagnosis = ", "NewDiagnosis"),
    ]:
        text = (PACKAGE / path).read_text()
        assert union in text
        shadow = tmp_path / f"{member}.py"
        shadow.write_text(text.replace(union, f"\nclass {member}: ...{union}{member} | "))
        command += ["--shadow-file", f"inplace_magic/{path}", str(shadow)]
    shadow = tmp_path / "traits.py"
    shadow.write_text((PACKAGE / "traits.py").read_text().replace("Literal[", 'Literal["new", ', 1))
    command += ["--shadow-file", "inplace_magic/traits.py", str(shadow), "inplace_magic/traits.py"]
    command += ["inplace_magic/diagnose/kinds/__init__.py", "inplace_magic/fixes/kinds/__init__.py"]
    printed = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True).stdout
    errors = [line for line in printed.splitlines() if '"assert_never"' in line]
    assert any("diagnose/kinds" in line and "NewFault" in line for line in errors), printed
    assert any("fixes/kinds" in line and "NewDiagnosis" in line for line in errors), printed
    assert any("traits.py" in line and "new" in line for line in errors), printed
