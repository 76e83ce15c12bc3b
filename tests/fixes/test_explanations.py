"""What an edit says about itself, and where it goes when the write is in an installed package."""

import textwrap

import pytest

from tests.fixes.bench import cells_of


def fixes_for(bench, program):
    return bench.check(cells_of(program)[0]).errors[0].fixes


def test_every_edit_says_what_it_assumes_until_it_is_verified(bench):
    fixes = fixes_for(bench, "h = w.exp()\nh += x\nh.sum().backward()")
    assert len(fixes) == 2
    assert "no operand ever has a wider dtype than `h`" in fixes[0].explanation
    for fix in fixes:
        assert "It assumes" in fix.explanation
        rest = fix.proven().explanation
        assert rest and "assumes" not in rest


def test_removing_a_write_says_that_the_callers_tensor_is_no_longer_changed(bench):
    program = """
        def doubled(t):
            t *= 2
            return t
        doubled(w.exp()).sum().backward()
    """
    best = fixes_for(bench, program)[0]
    assert best.edits[0].text.strip() == "t = t * 2"
    assert "The tensor that the caller passes is no longer changed." in best.explanation


def test_a_comment_does_not_change_the_fix(bench):
    program = "w.sum().backward()\nw -= 0.1 * w.grad{}"
    plain, commented = (
        [fix.title for fix in fixes_for(bench, program.format(comment))]
        for comment in ("", "  # not for create_graph=True or autograd.grad(")
    )
    assert plain == commented == ["update `w` under `torch.no_grad()`"]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    text = """
        def doubled(t):
            t *= 2
            return t
    """
    (packages / "scaling_helpers.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(packages)


def test_a_write_in_a_package_gets_a_workaround_and_then_a_patch_for_its_authors(bench, installed):
    program = """
        from scaling_helpers import doubled
        doubled(w.exp()).sum().backward()
    """
    report = bench.check(cells_of(program)[0])
    own, *_, patch = report.errors[0].fixes
    assert own.edits[0].text == "doubled(w.exp().clone()).sum().backward()"
    assert report.sources[patch.edits[0].source].library
    assert patch.edits[0].text.strip() == "t = t * 2"
    assert "the patch for its authors" in patch.explanation
