"""Iterations are numbered as the program's own loop variables count them, on every Python."""

import sys
import textwrap

import pytest

from inplace_magic.capture.calls.recorder import Tracker

PRELUDE = """\
import asyncio, contextlib

def fail():
    raise KeyError

def program():
"""
# Each `op(...)` is given the iteration of every loop around it.
PROGRAMS = {
    "with and try are no loops": """
        with contextlib.suppress(KeyError):
            op()
            fail()
        op()
        try:
            fail()
        except KeyError:
            op()
        op()
        op()
    """,
    "with in a loop": """
        for i in (1, 2, 3):
            with contextlib.suppress(KeyError):
                op(i)
                fail()
            op(i)
            with contextlib.nullcontext():
                op(i)
        op()
        op()
    """,
    "a handler in the middle of an iteration": """
        for i in (1, 2, 3):
            op(i)
            try:
                fail()
            except KeyError:
                op(i)
                for j in (1, 2):
                    op(i, j)
            finally:
                op(i)
            op(i)
        op()
    """,
    "a handler that continues": """
        for i in (1, 2, 3):
            try:
                op(i)
                if i == 2:
                    fail()
            except KeyError:
                op(i)
                continue
            op(i)
        op()
        with contextlib.nullcontext():
            op()
        op()
    """,
    "a loop that only a handler leaves": """
        numbers = iter((1, 2, 3))
        while True:
            try:
                i = next(numbers)
            except StopIteration:
                break
            op(i)
        op()
        for i in (1, 2):
            with contextlib.nullcontext():
                op(i)
            op(i)
        op()
    """,
    "while with continue": """
        i = 0
        while i < 4:
            i += 1
            op(i)
            if i == 2:
                continue
            op(i)
        op()
    """,
    "while with continue in a handler": """
        i = 0
        while i < 4:
            i += 1
            try:
                op(i)
                if i == 2:
                    fail()
            except KeyError:
                continue
            op(i)
        op()
    """,
    "nested whiles": """
        i = j = 0
        while i < 2:
            i, j = i + 1, 0
            op(i)
            while j < 2:
                j += 1
                op(i, j)
            op(i)
    """,
    "branches that take turns": """
        for i in (1, 2, 3, 4):
            if i % 2:
                op(i)
            else:
                op(i)
    """,
    "a branch that breaks": """
        for i in (1, 2):
            for j in (1, 2, 3):
                op(i, j)
                if j == 2:
                    op(i, j)
                    break
            op(i)
    """,
    "comprehensions": """
        for i in (1, 2):
            op(i, *[op(i, j) for j in (1, 2)][:0])
            op(i)
    """,
    "await": """
        async def numbers():
            yield 1
            yield 2
        async def work():
            await asyncio.sleep(0)
            op()
            async for i in numbers():
                op(i)
                await asyncio.sleep(0)
                op(i)
            op()
        coroutine = work()
        def drive():
            with contextlib.suppress(StopIteration):
                list(iter(lambda: coroutine.send(None), "never"))
        drive()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_call_is_in_the_iterations_that_its_loop_variables_say(name):
    counted, expected = [], []

    def op(*iterations):
        frame = sys._getframe(1)
        tracker.advance("op", frame)
        counted.append((frame.f_lineno, tracker.counts))
        expected.append((frame.f_lineno, iterations))

    namespace = {"op": op}
    exec(PRELUDE + textwrap.indent(textwrap.dedent(PROGRAMS[name]), "    "), namespace)
    tracker = Tracker(namespace["program"].__code__)
    namespace["program"]()
    assert len(counted) > 2
    assert counted == expected
