"""True values go to disk in their own dtype, and come back to be compared piece by piece."""

import contextlib
import math

import pytest
import torch

from inplace_magic.verify import record, values
from inplace_magic.verify.runs import RunResult
from inplace_magic.verify.values import Items


def play(side, folder, gradients, faults=()):
    result = RunResult()
    with contextlib.ExitStack() as undo:
        played = side(folder, result, undo)
        for gradient in gradients:
            result.backwards += 1
            items = Items(faults={result.backwards}.intersection(faults))
            items.add(f"backward {result.backwards}", gradient, is_gradient=True)
            played.add(items)
    return result


def differences(folder, true, other, faults=()):
    play(record.Keeper, folder, true, faults)
    return play(record.Comparer, folder, other).differences


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.int8])
def test_one_wrong_element_in_the_last_piece_is_found(tmp_path, dtype):
    true = torch.ones(values.PIECE + 1, 3, dtype=dtype).T
    wrong = true.clone()
    wrong[-1, -1] = 3
    (found,) = differences(tmp_path, [true, true], [true.contiguous(), wrong])
    assert (found.what, found.size) == ("backward 2", 2)
    assert (tmp_path / "tensors").stat().st_size == 2 * true.nbytes


def test_whole_tensors_are_kept_at_the_start_and_at_each_fault_and_the_rest_is_summed_up(tmp_path):
    true = torch.linspace(1, 2, 50)
    found = differences(tmp_path, [true] * 12, [-true] * 12, faults={7})
    assert len(found) == 12
    assert [index for index, each in enumerate(found, 1) if not each.is_estimate] == [1, 2, 7, 8, 9]


def test_many_faults_do_not_fill_the_disk(tmp_path):
    run = [torch.ones(50)] * 100
    assert differences(tmp_path, run, run, faults=range(100)) == []
    assert (tmp_path / "tensors").stat().st_size == record.MOST_WHOLE_WITH_FAULTS * run[0].nbytes


@pytest.mark.parametrize(
    ("true", "other", "is_same"),
    [
        (torch.tensor([math.nan, math.inf, 1]), torch.tensor([math.nan, math.inf, 1]), True),
        (torch.ones(3), torch.ones(3) + 1e-7, True),
        (torch.ones(0), torch.ones(0), True),
        (torch.ones(3), torch.tensor([1, math.nan, 1]), False),
        (torch.ones(3), torch.ones(3).double(), False),
        (torch.ones(3), torch.ones(1, 3), False),
        (torch.ones(3), None, False),
    ],
)
def test_only_rounding_is_forgiven(tmp_path, true, other, is_same):
    assert len(differences(tmp_path, [true] * 3, [other] * 3)) == (0 if is_same else 3)
