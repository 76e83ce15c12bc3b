"""When values without a graph are followed: around a line's first runs, and within a budget."""

from __future__ import annotations

from collections.abc import Callable

BACKWARDS = 2  # after the newest call stack was first seen
MAX_CALLS = 50_000  # in one window
EVALUATION_WEIGHT = 10  # a long stretch with grad mode off is no forward pass of training
MAX_CALLS_IN_ALL = 200_000
MAX_BACKWARDS_IN_ALL = 64  # a program that makes a module in each step never stops being new


class Window:
    """A stretch of the run in which cuts are listened for."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        self.is_open = False
        self.always = False  # one window follows another, as under --deep
        self.holders: set[object] = set()  # it stays open for these, and every result is followed
        self._on_close = on_close
        self._backwards_left = 0
        self._calls = 0
        self._calls_in_all = 0
        self._backwards_in_all = 0

    def renew(self) -> None:
        """A check begins, with a budget of its own."""
        self._calls = self._calls_in_all = self._backwards_in_all = 0
        self.open()

    def open(self) -> None:
        """Or keep it open for longer."""
        if self._calls_in_all < MAX_CALLS_IN_ALL and self._backwards_in_all < MAX_BACKWARDS_IN_ALL:
            self.is_open = True
            self._backwards_left = BACKWARDS

    def hold(self, holder: object) -> None:
        if self._calls_in_all < MAX_CALLS_IN_ALL:
            self.is_open = True
            self.holders.add(holder)

    def count_calls(self, count: int, *, evaluates: bool = False) -> None:
        self._calls += count * EVALUATION_WEIGHT if evaluates else count
        self._calls_in_all += count

    @property
    def is_spent(self) -> bool:
        return self._calls >= MAX_CALLS

    def after_backward(self) -> None:
        self._backwards_in_all += 1
        self._backwards_left -= 1
        if self._backwards_left <= 0 and not self.holders:
            self.close()

    def close(self) -> None:
        self._on_close()
        self.holders.clear()
        self._calls = 0
        self._backwards_left = BACKWARDS
        self.is_open = self.always
