"""Follows one thread from site to site, and counts the iterations of the loops around them."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from inplace_magic.capture.calls.bookmarks import Bookmark
from inplace_magic.capture.calls.loops import Counts, Move
from inplace_magic.capture.calls.sites import MAX_FRAMES, Site
from inplace_magic.capture.torch_api.frames import MODULE_CALL
from inplace_magic.code.handling import DRAWING

MAX_SITES = 20_000

# Shared by all checks, so that each reads a stack only once. A site says where, and nothing of
# what happened there.
_sites: dict[tuple[Any, ...], Site] = {}
_NOWHERE = Site("", None, None)


class Tracker:
    """The site of the latest call, and which iteration of each loop around it is running."""

    def __init__(self, boundary: CodeType | None) -> None:
        self.boundary = boundary
        self.counting = True  # off during backward, which runs code in an order of its own
        self.counts: Counts = ()
        self.site = _NOWHERE
        self.on_new_site: Callable[[Site], None] = lambda site: None

    def advance(self, op: str, innermost: FrameType) -> Site:
        """Move on to the site of this call. This runs for every op that autograd records.

        A training loop repeats itself, so the site that followed last time is tried first: to
        compare a stack with it is quicker than to build a key.
        """
        guess = self.site.successor
        if guess is not None and guess[0].op == op and _is_at(guess[0], innermost):
            site, move = guess
        else:
            site, move = self._look_up(op, innermost)
            if site.is_cut_off:
                return site  # its loops are not known, so it leaves the counts alone
        if self.counting:
            self.site = site
            if move is not None:
                last, step, entered = move
                if last < 0:
                    self.counts = entered
                else:
                    self.counts = (*self.counts[:last], self.counts[last] + step, *entered)
        return site

    def _look_up(self, op: str, innermost: FrameType) -> tuple[Site, Move | None]:
        key = _key_of(op, innermost, self.boundary)
        site = _sites.get(key)
        if site is None:
            site = _new_site(key, Site(op, innermost, self.boundary))
            if self.counting:
                self.on_new_site(site)
        elif any(each.reference() is None for each in site.modules):
            site.read(innermost)  # a new module has been given a dead one's id
        if site.is_cut_off:
            return site, None
        earlier = self.site
        if earlier not in site.moves:
            site.moves[earlier] = site.move_from(earlier)
        if self.counting and earlier is not _NOWHERE:
            earlier.successor = site, site.moves[earlier]
        return site, site.moves[earlier]


def _is_at(site: Site, frame: Any) -> bool:
    """Whether the stack from this frame outward is the site's."""
    compared: Any = None
    for code, offset, module in site.inner:
        if frame is None or frame.f_code is not code or frame.f_lasti != offset:
            return False
        if module is not None and frame.f_locals["self"] is not module():
            return False
        compared = frame
        frame = frame.f_back
    return compared.f_trace is site.bookmark or _is_under(compared, site.bookmark)


def _is_under(looping: FrameType, bookmark: Bookmark) -> bool:
    """Compare the callers of a frame that has no bookmark yet, and give it one."""
    frame = looping.f_back
    for code, offset, module in bookmark.outer:
        if frame is None or frame.f_code is not code or frame.f_lasti != offset:
            return False
        if module is not None and frame.f_locals["self"] is not module():
            return False
        frame = frame.f_back
    bookmark.put_on(looping)
    return True


def _key_of(op: str, frame: FrameType | None, boundary: CodeType | None) -> tuple[Any, ...]:
    """Of ids, because code objects hash slowly, and equal ones can come from different files."""
    parts: list[Any] = [op, id(boundary)]
    for _ in range(MAX_FRAMES):
        if frame is None:
            break
        code = frame.f_code
        callee = frame.f_locals["self"] if code is MODULE_CALL else code
        parts += id(callee), frame.f_lasti
        if code is boundary:
            break
        frame = frame.f_back
    return tuple(parts)


def _new_site(key: tuple[Any, ...], site: Site) -> Site:
    if len(_sites) >= MAX_SITES:
        for old in _sites.values():
            old.moves.clear()
            old.successor = None
        _sites.clear()
    _sites[key] = site
    return site


def drawing_sites() -> list[Site]:
    """Those at which any check has seen random numbers drawn."""
    return [site for site in list(_sites.values()) if site.op.strip("_") in DRAWING]
