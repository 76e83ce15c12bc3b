"""Every tutorial runs in a real kernel, and finds what its text says that it finds."""

import re
from pathlib import Path

import nbformat
import pytest

from notebooks.run import WIDGET, demonstrate, diagnoses, execute

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
MUTATED = "error[saved-mutated]"

# By the cell's id: the finding, and the write, which the text after the cell must quote.
# Every other checked cell must be clean.
FINDINGS = {
    "01_five_classic_faults": {
        "indices-broken": (MUTATED, "winner *= 5"),
        "guard-broken": (MUTATED, "chroma[chroma == 0] = 1"),
        "rows-broken": (MUTATED, "batch[row] = batch[row] + 0.1 * change"),
        "shrink-broken": (
            "error[leaf-write]",
            "codes[k] = nn.functional.softshrink(codes[k], 0.05)",
        ),
        "buffer-broken": (MUTATED, "optimizer.step()"),
    },
    "02_what_autograd_saves": {
        "after-exp": (MUTATED, "y += 1"),
        "alias": (MUTATED, "for_plotting *= 100"),
        "other-slice": (MUTATED, "pair[3:] = 0"),
        "latent": ("latent[saved-mutated]", "h.clamp_(max=2)"),
        "choice": (MUTATED, "target[0] = 1.0"),
    },
    "03_training_loops": {
        "gan-broken": (MUTATED, "critic_optimizer.step()"),
        "gan-silenced": ("warning[no-gradient]", "score = critic(fake.detach())"),
        "state-freed": ("error[freed-graph]", "state.square().sum().backward()"),
        "state-retained": (MUTATED, "optimizer.step()"),
        "once-broken": ("error[freed-graph]", "loss.backward()"),
    },
    "04_silent_faults": {
        "data": ("error[silent]", "y.data -= 1"),
        "training-checked": ("error[silent]", "hidden.data -= 0.5"),
        "numpy": ("error[silent]", "pixels *= 255"),
    },
    "05_a_real_model": {"broken": (MUTATED, "out += x")},
    "06_the_gradient_is_gone": {
        "broken": (MUTATED, "tokens += position"),
        "tempting": ("warning[no-gradient]", "tokens.add(position)"),
        "no-graph": ("error[no-gradient]", "loss = torch.tensor(halves).mean()"),
        "forced": ("warning[no-gradient]", "loss = torch.tensor(halves).mean()"),
    },
    "07_the_nan_and_its_mask": {
        "noticed": ("warning[non-finite]", None),
        "traced": ("warning[non-finite]", 'average = share @ net["describe"](points) / mass'),
    },
}
# What a cell must print, where the text relies on it.
PRINTED = {
    "saved": r"h.sin\(\) +saves \['self'\]\nh.exp\(\) +saves \['result'\]",
    "data": r"gradient: -0\.75",
    "training": r"final loss: 0\.0\d with the true gradients, 0\.[2-9]\d through",
    "numpy": r"255\., 510\., 765\.",
    "gan-tempting": r"mean (?![12]\.)",
    "gan-repaired": r"mean (1\.[89]|2\.[0-2]), spread 0\.[4-6][\s\S]*all 6\s+parameter",
    "frozen": r"not learning: `embed`, frozen",
    "once-compared": r"detached: loss 0\.[2-9]\d\ncomputed in the loop: loss 0\.00",
    "verdict": r"verified -> out = out \+ x",
    "tempting": r"accuracy: [56]\d%",
    "repaired-positions": r"(?s)accuracy: (9\d|100)%.*the same parameters get gradients as before",
    "noticed": r"step 6: loss 0\.\d+\nstep 7: loss nan",
    "guarded": r"step 100: loss 0\.00",
    "memory": r"128 KiB +relu",
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


def assert_matches_its_text(name, notebook):
    expected = dict(FINDINGS[name])
    for index, cell in enumerate(notebook.cells):
        outputs = cell.get("outputs", ())
        failed = any(output.output_type == "error" for output in outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", ())), cell.id
        printed = "".join(output.get("text", "") for output in outputs)
        assert re.search(PRINTED.get(cell.id, ""), printed), cell.id
        if not cell.source.startswith("%%autograd_check"):
            continue
        (diagnosis,) = diagnoses(cell)
        if cell.id not in expected:
            is_forward_only = cell.source.endswith("cross_entropy(model(images), labels)")
            summary = "nothing was tested" if is_forward_only else "no in-place fault"
            assert diagnosis.startswith(f"autograd-check: {summary}"), diagnosis
            continue
        finding, write = expected.pop(cell.id)
        assert diagnosis.startswith(finding), diagnosis
        assert set(re.findall(r"\d+ \| +(.*)\n *\| +\^", diagnosis)) == {write} - {None}, diagnosis
        assert write is None or f"`{write}`" in notebook.cells[index + 1].source
    assert not expected


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_fresh_run_finds_what_the_text_describes(name):
    assert_matches_its_text(name, execute(FOLDER / f"{name}.ipynb"))


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_stored_outputs_are_right_small_static_and_free_of_local_paths(name):
    notebook, text = read(name), (FOLDER / f"{name}.ipynb").read_text()
    nbformat.validate(notebook)
    assert_matches_its_text(name, notebook)
    assert "## Exercises" in text
    assert len(text) < 250_000
    assert WIDGET not in text
    assert not re.search(r"/(tmp|home|root|Users)/|site-packages|ipykernel_\d", text)
    assert str(FOLDER.parent) not in text


def test_the_choice_shows_a_loss_that_falls_and_one_that_is_zero():
    (cell,) = [cell for cell in read("02_what_autograd_saves").cells if cell.id == "choice"]
    text = " ".join(diagnoses(cell)[0].split())
    first, last = re.search(r"The loss is (\S+) and then (\S+) over", text).groups()
    assert float(last) < float(first) / 10 and "The loss is always 0" in text


def test_the_demo_prints_five_diagnoses_and_says_where_the_page_is(tmp_path, capsys):
    page = tmp_path / "build" / "demo.html"
    demonstrate(FOLDER / f"{NOTEBOOKS[0]}.ipynb", page)
    printed = capsys.readouterr().out
    assert (printed.count("error["), printed.count("Repaired: ")) == (5, 5)
    assert str(page) in printed
    assert "inplace-magic" in page.read_text()
