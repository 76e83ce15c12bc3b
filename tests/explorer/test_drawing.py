"""SVG, DOT and the static copy, and what happens when Graphviz fails."""

import base64
import dataclasses
import html
import itertools
import os
import random
import re
import sys
from xml.etree import ElementTree

import pygraphviz
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from inplace_magic.render.graph import layout
from inplace_magic.render.graph.folding import Arrow
from inplace_magic.render.graph.layout import export_dot
from inplace_magic.render.graph.svg import draw
from inplace_magic.render.graph.view import Request, Viewer
from inplace_magic.render.html import mime_bundle, render_page
from inplace_magic.render.payload.details import highlighted
from inplace_magic.report import Box, Graph, Report
from inplace_magic.source.lookup import split_lines
from tests.explorer.samples import op, two_faults

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)
awkward = st.text(st.sampled_from("<>&\"'\\{}|;#Nnl/ab\n\r\x00\x0c界"), min_size=1, max_size=20)
SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def pre(bundle):
    return re.search("<pre.*?>(.*)</pre>", bundle["text/html"], re.DOTALL)[1]


def picture(bundle):
    found = re.search(r'src="data:image/svg\+xml;base64,([^"]+)"', bundle["text/html"])
    return found and base64.b64decode(found[1]).decode()


@quick
@given(awkward)
@example("<b>x</b>")
@example("&lt;\\N\\")
def test_a_name_stays_text_in_svg_and_in_dot(name):
    view = Viewer(Graph((Box(0, "op", name),)), []).view(Request())
    shown = "".join(letter if letter.isprintable() else " " for letter in name)
    assert texts(draw(view, layout.Layout(200, 50, {0: (100, 25)}))) == [shown]
    drawn = pygraphviz.AGraph(string=export_dot(view)).draw(format="svg", prog="dot")
    assert "".join(texts(drawn)).split() == shown.split()


@pytest.mark.slow
@quick
@given(awkward | st.text())
def test_highlighting_keeps_every_line_and_column(text):
    lines = ["".join(piece for _, piece in line) for line in highlighted(text + "\nend")]
    assert lines == split_lines(text + "\nend")


def random_view(seed):
    chance, boxes = random.Random(seed), []
    for index in range(12):
        inputs = tuple(chance.sample(range(index), min(index, chance.randrange(3))))
        parameters = ("weight",) * chance.randrange(2)
        boxes.append(op(index, "f" * chance.randrange(1, 24), inputs, 2, parameters=parameters))
    return Viewer(Graph(tuple(boxes)), []).view(Request())


def points_on(spline):
    for first in range(0, len(spline) - 1, 3):
        a, b, c, d = (complex(*point) for point in spline[first : first + 4])
        for t in (step / 40 for step in range(41)):
            point = a * (1 - t) ** 3 + 3 * t * (1 - t) * (b * (1 - t) + c * t) + d * t**3
            yield point.real, point.imag


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_arrow_keeps_off_every_box_between_any_two_of_them(seed):
    plain = random_view(seed)
    pairs = list(itertools.permutations(range(len(plain.nodes)), 2))
    views = [dataclasses.replace(plain, arrows=(Arrow(*pair, "", False),)) for pair in pairs]
    text = len(plain.nodes)
    for (write, saved), places in zip(pairs, layout.lay_out(views), strict=True):
        points = [*points_on(places.edges[saved, text]), *points_on(places.edges[text, write])]
        label = places.centres[text]
        for index, node in enumerate(plain.nodes):
            (x, y), (width, height) = places.centres[index], node.size
            for across, down in points:
                assert abs(across - x) > width / 2 - 1 or abs(down - y) > height / 2 - 1
            assert abs(label[0] - x) > (width + 60) / 2 or abs(label[1] - y) > (height + 10) / 2


def test_the_static_copy_has_the_diagnosis_and_a_picture_that_needs_no_page():
    report = two_faults()
    bundle = mime_bundle(report)
    assert bundle["text/plain"] == str(report)
    assert str(report).split() == html.unescape(pre(bundle)).split()
    assert "overwrites" in texts(picture(bundle))
    assert "var(" not in picture(bundle)


def test_a_clean_report_is_one_line_and_starts_no_process(monkeypatch):
    monkeypatch.delattr(layout.subprocess, "run")
    bundle = mime_bundle(Report(operations=3))
    assert "\n" not in bundle["text/plain"]
    assert picture(bundle) is None


def test_a_finding_without_a_graph_is_still_shown():
    report = dataclasses.replace(two_faults(), graph=None)
    assert "h += skip" in mime_bundle(report)["text/html"]
    assert "No graph was recorded" in render_page(report)


@pytest.fixture
def broken_pygraphviz(tmp_path, monkeypatch):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('no wheel for this platform')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_without_any_graphviz_the_diagnosis_comes_with_the_reason(broken_pygraphviz):
    bundle = mime_bundle(two_faults())
    assert picture(bundle) is None
    for expected in ("h += skip", "no wheel for this platform", "`dot` on the path"):
        assert expected in bundle["text/plain"]
        assert expected in bundle["text/html"]


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for dot is a script")
def test_a_dot_on_the_path_stands_in_for_pygraphviz(broken_pygraphviz):
    child = layout.__file__.replace("layout.py", "layout_child.py")
    dot = broken_pygraphviz / "dot"
    dot.write_text(f'#!/bin/sh\n[ "$1" = -Tplain ] && PYTHONPATH= "{sys.executable}" -P "{child}"')
    dot.chmod(0o755)
    assert "overwrites" in texts(picture(mime_bundle(two_faults())))


def test_a_layout_that_stalls_is_stopped(broken_pygraphviz, monkeypatch):
    (broken_pygraphviz / "pygraphviz.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(layout, "TIME_LIMIT", 0.2)
    text = mime_bundle(two_faults())["text/plain"]
    assert "h += skip" in text
    assert "Graphviz took more than 0.2 seconds" in text
