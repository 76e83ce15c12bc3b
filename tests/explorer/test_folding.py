"""What is drawn and what is folded, on graphs written out here."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inplace_magic.quantities import format_bytes
from inplace_magic.render.graph.folding import MOST_BOXES
from inplace_magic.render.graph.memory import Memory
from inplace_magic.render.graph.view import FIRST_VIEW, Request, Viewer
from inplace_magic.report import Box, Finding, Graph, Label
from tests.explorer.samples import fault, kept, long_loop, op, two_faults

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def viewer_of(report):
    return Viewer(report.graph, report.findings)


def titles(view):
    return [node.title for node in view.nodes]


def chain(specifications):
    return tuple(
        op(i, "linear", (i - 1,) if i else (), 2, **more) for i, more in enumerate(specifications)
    )


@st.composite
def faulty_graphs(draw):
    """Any graph, with modules and loops that need not even nest."""
    random, boxes = draw(st.randoms(use_true_random=True)), []
    for _ in range(draw(st.integers(3, 60))):
        module = ".".join(random.choices("ab0", k=random.randrange(4)))
        iteration = tuple(random.choices([1, 2, 3], k=random.randrange(3)))
        for _ in range(random.choice([1, 1, 2, 5, 30])):
            index = len(boxes)
            inputs = tuple(random.sample(range(index), min(index, random.randrange(3))))
            saved = (kept(random.randrange(20)),)
            if random.random() < 0.1:
                boxes.append(Box(index, "input", "input"))
            else:
                boxes.append(
                    op(index, "f", inputs, 2, module=module, iteration=iteration, saved=saved)
                )
    first = len(boxes)
    boxes += [op(first + i, "g", (random.randrange(first),), 3) for i in range(3)]
    steps = sorted(
        random.sample([box for box in boxes if box.kind == "op"], 3), key=lambda box: box.id
    )
    return Viewer(Graph(tuple(boxes)), [fault(*steps)]), random


@pytest.mark.slow
@quick
@given(faulty_graphs(), st.sampled_from(["path", "all"]))
def test_a_view_holds_every_box_once_and_exactly_the_edges_between_them(case, scope):
    viewer, random = case
    folding, opened = viewer.foldings[scope], ()
    for _ in range(4):
        view = viewer.view(Request(0, scope, opened))
        held = [list(folding.inside(node.span)) for node in view.nodes]
        assert list(itertools.chain(*held)) == list(folding.members)
        owner = {at: index for index, positions in enumerate(held) for at in positions}
        edges = {(owner.get(i), owner[at]) for at in owner for i in viewer.outline.inputs[at]}
        assert set(view.edges) == {(a, b) for a, b in edges if a is not None and a != b}
        if folds := [node.span for node in view.nodes if not node.box]:
            opened += (random.choice(folds),)
            assert opened[-1] not in [x.span for x in viewer.view(Request(0, scope, opened)).nodes]


@quick
@given(faulty_graphs())
def test_the_first_view_is_small_and_shows_each_step_of_the_fault(case):
    view = case[0].view(Request())
    assert len(view.nodes) <= 60
    assert sorted(mark.number for node in view.nodes for mark in node.marks) == [1, 2, 3]
    (arrow,) = view.arrows
    assert "write" in view.nodes[arrow.write].classes
    assert "saved" in view.nodes[arrow.saved].classes


@quick
@given(faulty_graphs())
def test_folding_neither_loses_nor_doubles_bytes(case):
    viewer, _ = case
    storages = {saved.storage for box in viewer.outline.boxes for saved in box.saved}
    view = viewer.view(Request(scope="all"))
    assert sum(node.contents.kept_bytes for node in view.nodes) == 2048 * len(storages)


def test_a_long_loop_folds_on_both_sides_of_the_fault():
    view = viewer_of(long_loop(1000, bad=400)).view(Request())
    assert [title for title in titles(view) if "⊞" in title] == [
        "⊞ 398 × lines 3–4",
        "⊞ 597 × lines 3–4",
    ]
    assert len(view.nodes) <= FIRST_VIEW


def test_a_fold_of_many_passes_opens_into_a_few_smaller_ones():
    viewer = viewer_of(long_loop(1002, bad=1002))
    view = viewer.view(Request(opened=(viewer.view(Request()).nodes[0].span,)))
    assert titles(view).count("⊞ 100 × lines 3–4") == 10


def test_the_earliest_folds_close_again_when_too_many_are_open():
    viewer, opened = viewer_of(long_loop(5000, bad=1)), ()
    for _ in range(60):
        view = viewer.view(Request(opened=opened))
        opened += (next(node.span for node in view.nodes if not node.box),)
        assert len(view.nodes) <= MOST_BOXES


def test_layers_fold_under_their_module_names():
    boxes = chain(
        {"module": f"model.h.{layer}.{part}", "iteration": (layer + 1,)}
        for layer in range(12)
        for part in ["attn"] * 5 + ["mlp"] * 5
    )
    view = Viewer(Graph(boxes), [fault(boxes[67], boxes[68], boxes[-1])]).view(Request())
    assert {"⊞ model.h.0–5", "⊞ h.6.attn"} <= set(titles(view))


def test_repeated_ops_fold_without_a_recorded_loop():
    names = ["mm", "tanh"] * 500
    boxes = tuple(Box(i, "op", name, (i - 1,) if i else ()) for i, name in enumerate(names))
    assert "⊞ 50 × mm, tanh" in titles(Viewer(Graph(boxes), []).view(Request()))


def test_the_path_leaves_out_what_has_nothing_to_do_with_the_damage():
    viewer = viewer_of(two_faults())
    on_path, everything = (set(titles(viewer.view(Request(0, scope)))) for scope in ("path", "all"))
    assert everything - on_path == {"cos"}


def test_memory_counts_a_shared_storage_once_and_leaves_out_what_is_not_kept():
    slots = [
        kept(1),
        kept(1),
        kept(2, parameter=True),
        kept(3, "freed"),
        kept(4, "overwritten", 10),
    ]
    memory = Memory(chain({"saved": (slot,), "callers": (("cell", 1),)} for slot in slots))
    assert memory.by_box == [2048, 0, 0, 0, 10]
    assert memory.by_line == {"cell": {1: 2058, 2: 2058}}


def test_a_chain_too_tall_to_read_is_folded_but_keeps_its_fault_and_its_loss():
    boxes = chain([{}] * 23 + [{"variable": "loss"}, {}])
    view = Viewer(Graph(boxes), [fault(boxes[2], boxes[3], boxes[-1])]).view(Request())
    assert [node.span[0] for node in view.nodes if node.marks] == [2, 3, 24]
    assert "loss = linear" in titles(view)
    assert len(view.nodes) < 14


@pytest.mark.parametrize(
    ("parameters", "shown"),
    [
        (["net.a.weight", "net.b.weight"], ["a.weight", "b.weight"]),
        (["gen.a.weight", "disc.a.weight"], ["gen.a.weight", "disc.a.weight"]),
        (["gen.main.a.weight", "disc.main.a.weight"], ["gen…a.weight", "disc…a.weight"]),
    ],
)
def test_a_parameter_names_its_network_where_there_are_several(parameters, shown):
    view = Viewer(Graph(chain({"parameters": (name,)} for name in parameters)), []).view(Request())
    assert [node.rows[0][1] for node in view.nodes] == shown


def test_two_runs_of_one_backward_say_which_iteration_they_are():
    first, second = (Box(i, "backward", "backward", (0,), line=3, iteration=(2, i)) for i in (1, 2))
    boxes = (*chain([{}]), first, second)
    view = Viewer(Graph(boxes), [fault(*boxes)]).view(Request())
    assert [node.rows[0][1] for node in view.nodes[1:]] == ["iteration 2 / 1", "iteration 2 / 2"]


def test_only_what_has_no_way_round_a_cut_is_drawn_as_cut_off():
    boxes = (
        op(0, "linear", (), 2, parameters=("trunk.weight",)),
        op(1, "linear", (0,), 3, parameters=("branch.weight",)),
        op(2, "detach", (1,), 4),
        op(3, "add", (0, 2), 5),
        Box(4, "backward", "backward", (3,)),
    )
    labels = Label("cut", "cell", 4, box=2), Label("needed", "cell", 6, box=4)
    view = Viewer(Graph(boxes), [Finding("no-gradient", "warning", "", labels)]).view(Request())
    assert [node.span[0] for node in view.nodes if "cut-off" in node.classes] == [1]


def test_sizes_are_short():
    sizes = [0, 999, 1024, 1536, 300 * 2**20, 3 * 2**30]
    assert list(map(format_bytes, sizes)) == [
        "0 B",
        "999 B",
        "1 KiB",
        "1.5 KiB",
        "300 MiB",
        "3.00 GiB",
    ]


def test_a_static_picture_does_not_ask_for_a_double_click():
    viewer = Viewer(Graph(chain([{}] * 50)), [])
    live, static = (viewer.view(Request(is_static=flag)) for flag in (False, True))
    assert "double-click" in str([node.rows for node in live.nodes])
    assert "double-click" not in str([node.rows for node in static.nodes])
