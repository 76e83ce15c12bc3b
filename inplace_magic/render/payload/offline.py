"""The pictures of a page that has no kernel to ask for more."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator

from inplace_magic.render.graph.view import Request, Scope
from inplace_magic.render.payload.builder import PayloadBuilder
from inplace_magic.render.payload.places import Payload

MOST_FOLDS = 200
_BATCH = 20
_SCOPES: tuple[Scope, ...] = ("path", "all")


def scenes(payloads: PayloadBuilder) -> list[Payload]:
    """Each finding's first views, then a view for each fold, outermost first, up to the limit.

    Views for every combination of open folds would be too many, so a fold's view has only that
    fold open, with those that hold it.
    """
    findings = range(len(payloads.findings) or 1)
    scopes = _SCOPES if payloads.findings else _SCOPES[:1]
    made = payloads.scenes([Request(finding, scope) for scope in scopes for finding in findings])
    return [*made, *itertools.islice(_openings(payloads, made), MOST_FOLDS)]


def _openings(payloads: PayloadBuilder, first: list[Payload]) -> Iterator[Payload]:
    seen: set[Request] = set()
    queue = deque(request for scene in first for request in _folds(scene, seen))
    while queue:
        for scene in payloads.scenes([queue.popleft() for _ in range(min(_BATCH, len(queue)))]):
            if scene["problem"]:
                return
            queue += _folds(scene, seen)
            yield scene


def _folds(scene: Payload, seen: set[Request]) -> Iterator[Request]:
    for span in (node["span"] for node in scene["nodes"] if node["folded"]):
        key = Request(scene["finding"], scene["scope"], (span,))
        if key not in seen:
            seen.add(key)
            yield dataclasses.replace(key, opened=(*scene["opened"], span))
