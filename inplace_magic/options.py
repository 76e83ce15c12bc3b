"""The options of a check."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Options:
    deep: bool = False
    keep_going: bool = False
    eager: bool = False
    ignore: tuple[str, ...] = ()  # Python modules whose silent writes are deliberate

    @property
    def copies_saved_tensors(self) -> bool:
        return self.deep or self.keep_going
