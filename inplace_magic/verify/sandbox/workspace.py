"""The scratch folder of one verification. It needs no torch."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from inplace_magic.quantities import counted

# For a run to end by itself, once one of its threads or workers has been stopped.
SECONDS_TO_END = 10
# Only for a new process: a library that read one of these in a kernel would stay switched off.
SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_DISABLE_GIT": "true",
    "HF_HUB_OFFLINE": "1",
    "JOBLIB_MULTIPROCESSING": "0",  # its workers would not be confined
    "NO_ALBUMENTATIONS_UPDATE": "1",
}
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class OwnRun:
    """Where and when the user's own run began."""

    cwd: str = field(default_factory=os.getcwd)
    time: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Scratch:
    """What one confined run shares with its workers, and with whoever waits for it."""

    folder: Path  # the only place to write
    hidden: OwnRun | None = None  # the files that this run wrote are not seen

    @property
    def changes(self) -> Path:
        """The folder of what belongs to this run alone."""
        return self.folder / "run"

    @property
    def temporary_folders(self) -> dict[str, str]:
        """For the environment. The user's project can itself lie in the system's folder."""
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder))
        return temporary | {name: str(self.folder / name.lower()) for name in _CACHES}

    def effect(self) -> str:
        """What the run was stopped before, in words that can follow "stopped". Empty if nothing."""
        try:
            return (self.changes / "effect").read_text("utf-8").partition("\n")[0]
        except FileNotFoundError:
            return ""

    def note_effect(self, effect: str) -> None:
        with (self.changes / "effect").open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{effect}\n")


@dataclass
class Workspace:
    """What the extra runs of one verification share."""

    folder: Path
    allows_effects: bool
    own_run: OwnRun | None = None
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # before it goes
    hides_own_files: bool = False
    runs: int = 0

    @classmethod
    @contextlib.contextmanager
    def made(cls, allows_effects: bool, own_run: OwnRun | None = None) -> Iterator[Workspace]:
        # Workers' sockets lie here, and a socket's path has about 100 bytes. So the name is no
        # longer than that of the folder which `multiprocessing` would make for them.
        with tempfile.TemporaryDirectory(prefix="agck-", ignore_cleanup_errors=True) as name:
            workspace = cls(Path(name).resolve(), allows_effects, own_run)
            with workspace.undo:
                yield workspace

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def for_next_run(self) -> Scratch | None:
        """Each run starts from the real files. None for a run that is not to be confined."""
        self.runs += 1
        if self.allows_effects:
            return None
        scratch = Scratch(self.folder, self.own_run if self.hides_own_files else None)
        shutil.rmtree(scratch.changes, ignore_errors=True)
        scratch.changes.mkdir()
        return scratch

    def notes(self, subject: str, start: str = "") -> tuple[str, ...]:
        """`start` has further words on what the runs started from."""
        if not self.runs:
            return ()
        note = f"Verification ran the {subject} {counted(self.runs, 'more time')}{start}"
        if self.allows_effects:
            return (f"{note}. With --allow-effects, its outside effects happened each time.",)
        note += ", with its writes diverted to a scratch folder."
        if self.hides_own_files:
            note += " Those runs did not see the files that your own run has just written."
        return (note,)
