"""A finding's names, shapes and counts are those that the run showed, at a modest cost."""

import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import inplace_magic
from inplace_magic.capture.saved import records, values
from tests.capture.helpers import checked, labelled, outcome


def test_a_sequentials_input_is_not_named_for_a_write_inside_it():
    def program():
        model = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True))
        batch = torch.ones(2)
        model(batch).sum().backward()

    (finding,) = checked(program)[1].errors
    assert "batch" not in " ".join([finding.message, *finding.notes])


def test_a_weight_has_its_own_shape_its_own_reason_and_one_count_for_one_step():
    def program():
        model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(3, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.ones(1, 5)).sum().backward()
        loss = model(torch.ones(1, 5)).sum()
        optimizer.step()
        loss.backward()

    (finding,) = checked(program, keep_going=True)[1].errors
    assert (finding.variable, finding.tensor.shape, finding.count) == ("model.2.weight", (2, 3), 1)
    assert finding.reason == "linear needs its weight for its input's gradient."


def test_a_hook_that_moves_a_weight_which_backward_still_needs_is_found():
    def program():
        first, second = nn.Linear(2, 2), nn.Linear(2, 2)

        def decay(_):
            first.weight.data.mul_(0.5)

        second.weight.register_post_accumulate_grad_hook(decay)
        second(first(torch.ones(1, 2, requires_grad=True))).sum().backward()

    _, report = checked(program)
    assert labelled(report, "write") == ["first.weight.data.mul_(0.5)"]
    assert report.errors[0].gradient_error == pytest.approx(0.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_write_to_the_values_behind_a_sparse_matrix_is_found(layout):
    def program():
        edges, columns = torch.ones(2), torch.tensor([0, 1])
        if layout is torch.sparse_coo:
            matrix = torch.sparse_coo_tensor(columns.expand(2, 2), edges)
        else:
            matrix = torch.sparse_csr_tensor(torch.tensor([0, 1, 2]), columns, edges)
        weight = torch.ones(2, 2, requires_grad=True)
        loss = (matrix @ weight).sum()
        edges.mul_(3)
        loss.backward()
        return weight.grad.tolist()

    result, report = checked(program)
    assert result == outcome(program) != [[1, 1], [1, 1]]
    assert labelled(report, "write") == ["edges.mul_(3)"]


@pytest.mark.filterwarnings("ignore")
def test_a_write_to_a_complex_half_tensor_is_found():
    def program():
        scale = torch.ones(2, dtype=torch.chalf)
        product = torch.ones(2, dtype=torch.chalf, requires_grad=True) * scale
        scale.data.zero_()
        product.backward(torch.ones_like(product))

    assert labelled(checked(program)[1], "write") == ["scale.data.zero_()"]


def test_del_frees_a_local_after_a_finding():
    def program():
        large = torch.ones(3)
        alive = weakref.ref(large)
        gate = torch.ones(2, requires_grad=True).sigmoid()
        gate.data.mul_(2)
        gate.sum().backward()
        del large
        return alive()

    result, report = checked(program)
    assert (result, len(report.errors)) == (None, 1)


def test_a_torch_write_is_not_blamed_for_numpys_once_a_debugger_has_ended_the_tracing():
    def program():
        array = np.ones(2, dtype="float32")
        scale = torch.from_numpy(array)
        loss = (torch.ones(2, requires_grad=True) * scale).sum()
        sys.settrace(None)  # as `continue` does
        array *= 2
        scale.data.mul_(1)
        loss.backward()

    _, report = checked(program, deep=True)
    assert (len(report.errors), labelled(report, "write")) == (1, [])


@pytest.mark.parametrize("deep", [False, True])
def test_a_weight_that_many_steps_have_saved_is_copied_once(deep):
    weight, state = torch.eye(3, requires_grad=True), torch.ones(3, requires_grad=True)
    with inplace_magic.check(deep=deep):
        for _ in range(50):
            state = weight @ state
        weight.data.mul_(2)
        saved = records.filed_storage(weight).records()
    assert len(saved) == 50
    assert len({id(each.original) for each in saved}) == 1
    assert torch.equal(saved[0].original, torch.eye(3))


def test_filling_rows_through_data_looks_at_no_more_for_each_row_in_a_longer_table(monkeypatch):
    def looks_for(rows):
        looks.clear()
        table, weight = torch.ones(rows + 1, 2), torch.ones(2, requires_grad=True)
        with inplace_magic.check():
            losses = []
            for row in range(rows):
                losses.append((table[row] * weight).sum())
                table.data[row + 1] = 2
        return len(looks)

    looks, may_overlap = [], values.may_overlap
    monkeypatch.setattr(values, "may_overlap", lambda *two: looks.append(1) or may_overlap(*two))
    assert 0 < looks_for(400) <= 4 * looks_for(100)


def test_a_module_is_named_without_running_the_users_code():
    class Net(nn.Sequential):
        def named_modules(self, *args, **kwargs):
            pytest.fail("the check called a method of the user's")

    def program():
        model = Net(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True))
        model(torch.ones(2)).sum().backward()

    report = checked(program)[1]
    assert "model.2" in {box.module for box in report.graph.boxes}
