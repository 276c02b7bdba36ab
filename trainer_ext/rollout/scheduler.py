"""Which rows run now, and which pages they hold. No tensors here."""

from collections import Counter, deque
from dataclasses import dataclass, field

from ..kernels.pages import PAGE
from .sampling import Row


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass
class Prompt:
    """All of a prompt but its last token, stored once for every row that has it. Each row decodes from that token."""

    tokens: tuple[int, ...]
    pages: list[int]
    first_row: Row
    routes: list = field(default_factory=list)


@dataclass
class Running:
    row: Row
    prompt: Prompt
    own_pages: list[int]


def pages_of(row: Row) -> int:
    return _pages(len(row.prompt) - 1) + _pages(row.limit)


def pages_wanted(rows: list[Row], most_rows: int) -> int:
    """Enough for the largest rows that could run together."""
    prompts = sorted(_pages(len(prompt) - 1) for prompt in {row.prompt for row in rows})
    return sum(prompts[-most_rows:]) + sum(sorted(_pages(row.limit) for row in rows)[-most_rows:])


class Scheduler:
    """Admits a row with pages for its whole limit, so a running row is never stopped for want of room.

    Page 0 is left to the rows that pad a batch.
    """

    def __init__(self, rows: list[Row], pages: int, most_rows: int) -> None:
        groups: dict[tuple[int, ...], list[Row]] = {}
        for row in rows:
            groups.setdefault(row.prompt, []).append(row)
        self.waiting = deque(row for group in groups.values() for row in group)
        self.unfinished = Counter({prompt: len(group) for prompt, group in groups.items()})
        self.free, self.most_rows = list(range(pages, 0, -1)), most_rows
        self.prompts: dict[tuple[int, ...], Prompt] = {}
        self.running: list[Running] = []

    def admit(self) -> list[Prompt]:
        """Start the waiting rows that fit, and return the prompts that are not stored yet."""
        fresh = []
        while self.waiting and len(self.running) < self.most_rows:
            row = self.waiting[0]
            if (_pages(row.limit) if row.prompt in self.prompts else pages_of(row)) > len(self.free):
                break
            if row.prompt not in self.prompts:
                self.prompts[row.prompt] = Prompt(row.prompt[:-1], self._take(len(row.prompt) - 1), row)
                fresh.append(self.prompts[row.prompt])
            self.running.append(Running(self.waiting.popleft(), self.prompts[row.prompt], self._take(row.limit)))
        return fresh

    def finish(self, done: Running) -> None:
        self.running = [other for other in self.running if other is not done]
        self.free += done.own_pages
        self.unfinished[done.row.prompt] -= 1
        if not self.unfinished[done.row.prompt]:
            self.free += self.prompts.pop(done.row.prompt).pages

    def _take(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(_pages(tokens))]
