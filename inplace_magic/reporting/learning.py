"""Gathers the parameters into a few rows, by model, state and line, and gives each a short name."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from inplace_magic.diagnose import wording
from inplace_magic.report import LearningRow, State
from inplace_magic.trace import ParameterState, Trace

MOST_PATHS = 3  # in a row's name
MOST_RANGES = 3

_ITEM = re.compile(r"\[\d+\].*")
_INDEX = re.compile(r"(?<=[.\[])\d+(?=$|[.\]])")


def rows_of(trace: Trace) -> tuple[LearningRow, ...]:
    """Any document that a row cites joins `trace.documents`."""
    models: dict[str, list[ParameterState]] = {}
    for parameter in trace.learning:
        models.setdefault(_model_of(parameter), []).append(parameter)
    rows = []
    for model, members in models.items():
        paths = {parameter.name: parameter.name for parameter in members}
        paths |= {path: name for path, name in trace.aliases.items() if path.startswith(model)}
        groups: dict[tuple[State, wording.SourceLine | None], list[ParameterState]] = {}
        for parameter in members:
            line = wording.cite(parameter.place, trace.documents)
            groups.setdefault((parameter.state, line), []).append(parameter)
        for (state, line), group in groups.items():
            names = dict.fromkeys(parameter.name for parameter in group)
            others = [path for path, name in paths.items() if name not in names]
            source, number = line or (None, None)
            size = sum(parameter.size for parameter in group)
            name = name_for(names, others) if others else model
            rows.append(LearningRow(name, tuple(names), state, source, number, size))
    return tuple(rows)


def _model_of(parameter: ParameterState) -> str:
    """The modules in a list count as one."""
    return _ITEM.sub("", parameter.model) or wording.paths_of(parameter.name)[0]


def name_for(names: Collection[str], others: Sequence[str]) -> str:
    """For parameters of one model. It covers none of its `others`, or says that it is a part."""
    modules = wording.modules_of(names, others)
    paths = _with_ranges(modules)
    if len(paths) <= MOST_PATHS:
        return ", ".join(paths)
    shared = set.intersection(*(set(wording.paths_of(module)) for module in modules))
    prefix = max(shared, key=len)
    endings = sorted({module.rpartition(".")[2] for module in modules})
    rivals = {path.rpartition(".")[2] for name in others for path in wording.paths_of(name)}
    if len(endings) <= MOST_PATHS and rivals.isdisjoint(endings):
        return f"{prefix}.*.{_any_of(endings)}"
    return f"{prefix} (in part)"


def _with_ranges(paths: Iterable[str]) -> list[str]:
    """`layers.0-11.attention` for twelve of them."""
    indices: dict[tuple[str, str], list[int]] = {}
    merged = []
    for path in paths:
        if index := _INDEX.search(path):
            indices.setdefault((path[: index.start()], path[index.end() :]), []).append(
                int(index[0])
            )
        else:
            merged.append(path)
    for (before, after), numbers in indices.items():
        ranges = _ranges(sorted(numbers))
        if len(ranges) > MOST_RANGES:
            merged += (f"{before}{span}{after}" for span in ranges)
        else:
            merged.append(f"{before}{_any_of(ranges)}{after}")
    return merged


def _any_of(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else "{" + ",".join(parts) + "}"


def _ranges(numbers: list[int]) -> list[str]:
    ranges = []
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ranges
