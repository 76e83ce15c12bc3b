"""A path knows its parts, so nothing has to parse its text."""

import ast
import random

import pytest

from inplace_magic.source.names import AccessPath


@pytest.mark.parametrize("seed", range(20))
def test_a_path_that_was_built_equals_the_one_read_from_its_code(seed):
    draw, path = random.Random(seed), AccessPath("model")
    for _ in range(draw.randrange(5)):
        key = draw.choice(["0", "'a.b'", "'x[1]'"])
        path = path.item(key) if draw.random() < 0.5 else path.attribute(draw.choice("abc"))
    read = AccessPath.of(ast.parse(path, mode="eval").body)
    assert (read.lineage, read.last_name) == (path.lineage, path.last_name)
    assert read.root == "model"
    assert path.under("model", AccessPath("self")) == path.replace("model", "self")


def test_a_sequentials_layer_is_an_item_in_code():
    assert AccessPath("net").attribute("0").attribute("weight").code == "net[0].weight"


def test_the_result_of_a_call_has_no_path():
    assert AccessPath.of(ast.parse("make().weight", mode="eval").body) is None
