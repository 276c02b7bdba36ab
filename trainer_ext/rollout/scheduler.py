"""Which rows run now, and which pages they hold. No tensors here."""

from collections import Counter, deque
from dataclasses import dataclass, field

from ..kernels.pages import PAGE
from .sampling import Row


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass
class Prompt:
    """All of a prompt but its last token, stored once for every row that has it. Each row decodes from that token.

    Tokens after the first `shared` start a fresh page. The first `stored` are there from an earlier turn.
    """

    tokens: tuple[int, ...]
    pages: list[int]
    first_row: Row
    shared: int
    stored: int = 0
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


def pages_to_keep(rows: list[Row], earlier: dict[int, Running]) -> int:
    """Enough for all the rows at once, with those in `earlier` going on in their old pages."""
    fresh = [row for row in rows if id(row) not in earlier]
    held = {page for each in earlier.values() for page in each.prompt.pages + each.own_pages}
    growth = sum(_growth(row, earlier[id(row)]) for row in rows if id(row) in earlier)
    return pages_wanted(fresh, len(fresh)) + len(held) + growth


def _growth(row: Row, before: Running) -> int:
    shared = before.prompt.shared
    needed = _pages(shared) + _pages(len(row.prompt) - 1 - shared + row.limit)
    return max(0, needed - len(before.prompt.pages) - len(before.own_pages))


def continuations(rows: list[Row], finished: list[Running]) -> dict[int, Running]:
    """By the id of each row whose prompt goes on from a finished row: that row. None is taken twice."""
    left, found = [((*each.row.prompt, *each.row.tokens), each) for each in finished], {}
    for row in rows:
        at = next((i for i, (tokens, _) in enumerate(left) if row.prompt[: len(tokens)] == tokens), None)
        if at is not None:
            found[id(row)] = left.pop(at)[1]
    return found


class Scheduler:
    """Admits a row with pages for its whole limit, so a running row is never stopped for want of room.

    Page 0 is left to the rows that pad a batch. With `earlier`, from `continuations`, finished rows keep their
    pages for another turn, and `pages` must be at least `pages_to_keep`.
    """

    def __init__(self, rows: list[Row], pages: int, most_rows: int, earlier: dict[int, Running] | None) -> None:
        groups: dict[tuple[int, ...], list[Row]] = {}
        for row in rows:
            groups.setdefault(row.prompt, []).append(row)
        self.waiting = deque(row for group in groups.values() for row in group)
        self.unfinished = Counter({prompt: len(group) for prompt, group in groups.items()})
        held = {page for each in (earlier or {}).values() for page in each.prompt.pages + each.own_pages}
        self.free, self.most_rows = [page for page in range(pages, 0, -1) if page not in held], most_rows
        self.earlier = earlier
        self.finished: list[Running] = []
        self.prompts: dict[tuple[int, ...], Prompt] = {}
        self.running: list[Running] = []

    def admit(self) -> list[Prompt]:
        """Start the waiting rows that fit, and return the prompts that are not stored yet."""
        fresh = []
        while self.waiting and len(self.running) < self.most_rows:
            row = self.waiting[0]
            if self.earlier and (before := self.earlier.get(id(row))):
                pages = before.prompt.pages + before.own_pages + self._take(PAGE * _growth(row, before))
                stored = len(before.row.prompt) + len(before.row.tokens) - 1
                fresh.append(Prompt(row.prompt[:-1], pages, row, before.prompt.shared, stored, list(before.row.routes)))
                self.running.append(Running(self.waiting.popleft(), fresh[-1], []))
                continue
            if (_pages(row.limit) if row.prompt in self.prompts else pages_of(row)) > len(self.free):
                break
            if row.prompt not in self.prompts:
                shared = len(row.prompt) - 1
                self.prompts[row.prompt] = Prompt(row.prompt[:-1], self._take(shared), row, shared)
                fresh.append(self.prompts[row.prompt])
            self.running.append(Running(self.waiting.popleft(), self.prompts[row.prompt], self._take(row.limit)))
        return fresh

    def finish(self, done: Running) -> None:
        self.running = [other for other in self.running if other is not done]
        if self.earlier is not None:
            self.finished.append(done)
            return
        self.free += done.own_pages
        self.unfinished[done.row.prompt] -= 1
        if not self.unfinished[done.row.prompt]:
            self.free += self.prompts.pop(done.row.prompt).pages

    def _take(self, tokens: int) -> list[int]:
        return [self.free.pop() for _ in range(_pages(tokens))]
