"""Choose the checkpoint to resume from, and write new ones so that a complete one is on disk at every moment."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from pathlib import Path

from transformers import TrainingArguments

from ...errors import InputError
from ...log import logger
from ...parallel.ranks import Ranks
from .checkpoint_files import (
    SUPERSEDED,
    TRAINER_STATE,
    checkpoints_in,
    find_defect,
    read_json,
    read_resume_state,
    step_of,
)
from .output_dir import check_writable, set_aside, write_errors_explained

# The most work that SIGKILL can cost, besides the step in progress. An adapter saves in seconds.
MAX_CHECKPOINT_AGE_SECONDS = 15 * 60
_SAME_DISK = "The processes do not see the same files, and all must read the same disk."


class SaveReason(Enum):
    SCHEDULED = auto()  # `save_strategy` or a callback asked for it.
    PERIODIC = auto()  # The last checkpoint is too old. The next one replaces this one.
    STOP = auto()  # The run ends early.


def find_checkpoint(wanted: bool | str | Path | None, output_dir: Path, ranks: Ranks) -> Path | None:
    """Return the checkpoint that `resume_from_checkpoint` means. Every process takes the same one, or all refuse."""
    if not wanted:
        return None
    if wanted is True:
        return _last_complete_checkpoint(output_dir, ranks)
    defects = ranks.all_gather_object(find_defect(Path(wanted)))
    if any(defects):
        cause = f"{wanted} is not a whole checkpoint: {next(filter(None, defects))}."
        raise InputError(cause if all(defects) else f"{cause} {_SAME_DISK}")
    return Path(wanted)


def _last_complete_checkpoint(folder: Path, ranks: Ranks) -> Path:
    missing = f"There is no whole checkpoint in {folder} to resume from."
    finished = [path for _, path in checkpoints_in(folder) if read_json(path / TRAINER_STATE) is not None]
    views = ranks.all_gather_object([path.name for path in finished])
    if any(views) and not all(views):
        raise InputError(f"{missing} {_SAME_DISK}")
    latest = sorted({view[0] for view in views if view})
    if len(latest) > 1:
        raise InputError(f"The processes would resume from different checkpoints: {', '.join(latest)}. {_SAME_DISK}")
    defects: list[str] = []
    for name in views[0]:
        defect = next(filter(None, ranks.all_gather_object(find_defect(folder / name))), None)
        if defect is None:
            for passed_over in defects:
                logger.warning("%s The run resumes from %s.", passed_over, name)
            return folder / name
        defects.append(f"{name} cannot be used: {defect}.")
    raise InputError(" ".join([missing, *defects[:1]]))


def writing_turns(args: TrainingArguments) -> list[bool]:
    """Return, for each turn, whether this process moves files. With `save_on_each_node`, nodes may share a disk."""
    first = args.process_index == 0
    return [first, args.should_save and not first] if args.save_on_each_node else [first]


class Checkpointer:
    """Manages the checkpoint folders of one call of `train()`. transformers writes their files."""

    def __init__(self, args: TrainingArguments, ranks: Ranks, resumed: Path | None = None) -> None:
        self.args = args
        self.ranks = ranks
        self.folder = Path(args.output_dir)
        self.resumes_here = resumed is not None and resumed.absolute().parent.resolve() == self.folder.resolve()
        self.reason = SaveReason.SCHEDULED
        self.in_save = False
        self.saved_step: int | None = None  # Of the last checkpoint that can be resumed.
        self._saved_at = time.monotonic()
        # Checkpoints after this step are an earlier run's. None once they are set aside.
        self._resumed_step = step_of(resumed) if resumed and self.resumes_here else None

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def is_due(self) -> bool:
        """Return whether a periodic checkpoint is due, by this process's clock."""
        return self.args.save_strategy != "no" and time.monotonic() - self._saved_at >= MAX_CHECKPOINT_AGE_SECONDS

    @contextmanager
    def unscheduled(self, reason: SaveReason) -> Iterator[None]:
        """Make the block's checkpoint resumable, and keep a periodic one from evicting those that were asked for."""
        only_model = self.args.save_only_model
        limit = self.args.save_total_limit
        self.reason = reason
        self.args.save_only_model = False
        if reason is SaveReason.PERIODIC:
            self.args.save_total_limit = None
        try:
            yield
        finally:
            self.reason = SaveReason.SCHEDULED
            self.args.save_only_model = only_model
            self.args.save_total_limit = limit
            self._saved_at = time.monotonic()  # After a failure too, or every step would try again.

    @contextmanager
    def writing(self, folder: str | Path) -> Iterator[None]:
        """Wrap a block that writes to `folder`. In a checkpoint, all processes wait for it, and share its failure."""
        with self.ranks.failing_together() if self.in_save else nullcontext(), write_errors_explained(Path(folder)):
            yield

    @contextmanager
    def saving(self, step: int, best_step: int | None) -> Iterator[None]:
        """Wrap the save of a checkpoint. If it fails, the earlier checkpoints are as they were."""
        superseded: dict[Path, Path] = {}
        started = False
        self.in_save = True
        try:
            for writes_now in writing_turns(self.args):
                with self.writing(self.folder):
                    if writes_now:
                        self._make_room(step, best_step, superseded)
            started = True
            # Once one process has left, the launcher kills the others, so all wait here for the last file.
            with self.writing(self.path(step)):
                yield
        except BaseException:
            if started and self.args.should_save and read_json(self.path(step) / TRAINER_STATE) is None:
                shutil.rmtree(self.path(step), ignore_errors=True)
            for original, renamed in superseded.items():
                if not original.exists():
                    renamed.rename(original)
            raise
        finally:
            self.in_save = False
        if not self.args.save_only_model:
            self.saved_step = step
            self._saved_at = time.monotonic()
        for renamed in superseded.values():
            shutil.rmtree(renamed, ignore_errors=True)

    def _make_room(self, step: int, best_step: int | None, superseded: dict[Path, Path]) -> None:
        """Rename the checkpoints that this one replaces, which hides them from `save_total_limit`, and record them."""
        check_writable(self.folder)
        if self._resumed_step is not None:
            set_aside(self.folder, [path for other, path in checkpoints_in(self.folder) if other > self._resumed_step])
            self._resumed_step = None
        for other, path in checkpoints_in(self.folder):
            replaces = not self.args.save_only_model and other != best_step and read_resume_state(path).get("periodic")
            if other != step and not replaces:
                continue
            renamed = path.with_name(SUPERSEDED + path.name.removeprefix(SUPERSEDED))
            if renamed != path and renamed.exists():
                # A killed run was writing this step again.
                shutil.rmtree(path if find_defect(path) else renamed)
            if path.exists():
                path.rename(renamed)
                superseded[path] = renamed
