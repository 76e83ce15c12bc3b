import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inplace_magic.render.diff import (
    apply_edits,
    chosen_edits,
    diff_lines,
    edit_file,
    hunks,
    patch,
)
from inplace_magic.report import Edit, Finding, Fix, Report, Source
from inplace_magic.run.notebook import edit_notebook
from tests.entry_points.helpers import notebook_json

TEXT = "a = 1\nb += 'é'\nc = 3"
EDIT = Edit("f", 2, 2, "with x:\n    b += 'é'")
EDITED = "a = 1\nwith x:\n    b += 'é'\nc = 3"
SAVED_AS = {
    "plain": lambda text: (text + "\n").encode(),
    "no final newline": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
}


def git_apply(folder, name, before, after):
    (folder / name).write_bytes(before)
    subprocess.run(["git", "apply"], input=patch(name, before, after), cwd=folder, check=True)
    return (folder / name).read_bytes()


@pytest.mark.parametrize("form", SAVED_AS)
def test_git_applies_the_patch_and_the_file_keeps_its_form(tmp_path, form):
    save = SAVED_AS[form]
    after = edit_file(save(TEXT), TEXT + "\n" * (form == "plain"), [EDIT])
    assert git_apply(tmp_path, "train.py", save(TEXT), after) == save(EDITED)


@pytest.mark.parametrize("name", ["my train.py", "訓練.py", 'say "a\tb".py'])
def test_git_finds_a_file_with_an_awkward_name(tmp_path, name):
    assert git_apply(tmp_path, name, b"a\n", b"b\n") == b"b\n"


def test_a_coding_line_is_honoured():
    head = "# coding: latin-1\n"
    after = edit_file((head + TEXT).encode("latin-1"), head + TEXT, [Edit("f", 3, 3, "b = 'ü'")])
    assert after == f"{head}a = 1\nb = 'ü'\nc = 3".encode("latin-1")


def test_a_file_that_has_changed_since_the_run_is_not_edited():
    assert edit_file(b"# new\n" + TEXT.encode(), TEXT, [EDIT]) is None


def test_later_lines_of_a_diff_count_the_lines_that_were_added():
    lines = diff_lines(TEXT, [Edit("f", 3, 3, "c = 4"), Edit("f", 1, 1, "z = 0\na = 1")])
    assert list(lines) == [
        ("+", 1, "z = 0"),
        (" ", 2, "a = 1"),
        ("-", 3, "c = 3"),
        ("+", 4, "c = 4"),
    ]


def test_only_whole_local_fixes_of_errors_in_the_users_files_are_taken():
    def finding(*edits, severity="error", scope="local", verdict="not-run"):
        return Finding("silent", severity, "", (), (Fix("", scope, verdict, edits),))

    free = Edit("f", 1, 1, "a = 2")
    findings = (
        finding(EDIT),
        finding(EDIT),
        finding(free, Edit("f", 2, 3, "overlaps")),
        finding(free, severity="latent"),
        finding(free, scope="structural"),
        finding(free, verdict="failed"),
        finding(Edit("lib", 1, 1, "x")),
    )
    sources = {"f": Source("f", TEXT), "lib": Source("lib", TEXT, library=True)}
    assert chosen_edits(Report(sources, findings)) == {"f": [EDIT]}


def test_structural_fixes_are_taken_on_request_unless_they_interleave():
    def finding(*lines):
        edits = tuple(Edit("f", line, line, "") for line in lines)
        return Finding("freed-graph", "error", "", (), (Fix("", "structural", edits=edits),))

    report = Report({"f": Source("f", "a\n" * 9)}, (finding(1, 4), finding(2, 6), finding(7, 8)))
    assert chosen_edits(report) == {}
    assert [edit.line for edit in chosen_edits(report, structural=True)["f"]] == [1, 4, 7, 8]


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("number", [1, 2, 3])
def test_an_empty_text_deletes_its_line_and_leaves_no_blank_one(form, number):
    save, kept = SAVED_AS[form], TEXT.split("\n")
    del kept[number - 1]
    after = edit_file(save(TEXT), TEXT + "\n" * (form == "plain"), [Edit("f", number, number, "")])
    assert after == save("\n".join(kept))


def test_a_line_is_deleted_from_a_notebook():
    content = notebook_json(TEXT).encode()
    after = edit_notebook(content, 0, Source("In[1]", TEXT), [Edit("f", 3, 3, "")])
    assert after.decode() == notebook_json("a = 1\nb += 'é'")


def test_a_move_is_shown_with_the_lines_that_it_passes_and_a_far_edit_apart():
    text = "\n".join("abcdefghij")
    edits = (Edit("f", 1, 1, ""), Edit("f", 3, 3, "c\na"), Edit("f", 9, 9, "x"))
    assert hunks(text, edits) == [
        [("-", 1, "a"), (" ", 1, "b"), (" ", 2, "c"), ("+", 3, "a")],
        [("-", 9, "i"), ("+", 9, "x")],
    ]


some_lines = st.lists(st.text("ab \x0c\u2028", min_size=1, max_size=3), max_size=5)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(some_lines, some_lines.filter(bool), some_lines, some_lines, st.sampled_from(["\n", "\r\n"]))
def test_an_edit_replaces_its_lines_and_no_others(head, old, new, tail, ending):
    def text(*parts):
        return "".join(line + ending for part in parts for line in part)

    edit = Edit("f", len(head) + 1, len(head) + len(old), "\n".join(new))
    assert apply_edits(text(head, old, tail), [edit]) == text(head, new, tail)
    shown = list(diff_lines(text(head, old, tail), [edit]))
    assert [line.text for line in shown if line.sign != "+"] == old
    assert [line.text for line in shown if line.sign != "-"] == new
