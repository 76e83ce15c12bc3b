"""Numbers as a reader wants them."""

from collections.abc import Iterable


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 100:
            return f"{size:.3g} {unit}"
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"


def first(count: int, noun: str) -> str:
    return f"the first {noun}" if count == 1 else f"the first {counted(count, noun)}"


def counted(number: int, noun: str) -> str:
    if number != 1:
        noun += "es" if noun.endswith("ss") else "s"
    return f"{number:,} {noun}"


def listed(words: list[str]) -> str:
    """`a, b and c`."""
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def in_backticks(names: Iterable[str]) -> str:
    return listed([f"`{name}`" for name in names])
