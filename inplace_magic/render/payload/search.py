"""The entries that the front end's search looks through."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable

from inplace_magic.render.excerpts import classes_in
from inplace_magic.render.graph import captions
from inplace_magic.render.graph.captions import SourceLine
from inplace_magic.render.graph.view import Viewer
from inplace_magic.render.payload.places import Payload, Places


def search_index(viewer: Viewer, places: Places) -> list[Payload]:
    """One entry for all the boxes that read alike, so a long loop adds nothing to its size."""
    alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for at, box in enumerate(viewer.outline.boxes):
        alike[box.op, box.variable, box.module, box.parameters, box.source, box.line].append(at)
    entries, classes = [], _Classes(places)
    for positions in alike.values():
        on_path = next((at for at in positions if at in viewer.foldings["path"]), None)
        box = captions.as_named(viewer.outline, positions[0])
        entries.append(
            {
                "title": captions.box_title(box),
                "module": box.module,
                "classes": classes.around(captions.stack_of(box)),
                "hidden": " ".join([*box.parameters, box.node or ""]),
                "place": places.place(box.source, box.line),
                "position": positions[0] if on_path is None else on_path,
                "onPath": on_path is not None,
                "count": len(positions),
            }
        )
    return entries


class _Classes:
    """Finds the class that a line is written in."""

    def __init__(self, places: Places) -> None:
        self._sources = places.sources
        self._by_line = functools.cache(self._read)

    def around(self, stack: Iterable[SourceLine]) -> list[str]:
        """Innermost first."""
        names = [self._by_line(key).get(line) for key, line in stack]
        return [name for name in dict.fromkeys(reversed(names)) if name]

    def _read(self, key: str) -> dict[int, str]:
        source = self._sources[key]
        names: dict[int, str] = {}
        for name, first, last in classes_in(source):
            names.update(dict.fromkeys(range(first, min(last, len(source.text)) + 1), name))
        return names
