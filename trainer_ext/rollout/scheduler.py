"""Which rows run now, and which pages they hold. No tensors here."""

from collections import deque
from dataclasses import dataclass, field

from ..kernels.pages import PAGE
from .sampling import Row

AHEAD = 64  # Tokens for which a row gets pages at a time, when they are scarce.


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


@dataclass(eq=False)
class Running:
    """The device is `ahead` of `row.tokens` by the steps that the host has not read yet."""

    row: Row
    prompt: Prompt
    own_pages: list[int]
    ahead: int = 0

    @property
    def left(self) -> int:
        return self.row.limit - len(self.row.tokens) - self.ahead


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
    """If the pages suffice for every row's whole limit, a row gets them as it starts. Otherwise it gets them as it
    grows, since most rows stop early. When they run out, the newest rows step back, and store their tokens again later.

    Page 0 is left to the rows that pad a batch. With `earlier`, from `continuations`, finished rows keep their
    pages for another turn, and `pages` must be at least `pages_to_keep`.
    """

    def __init__(self, rows: list[Row], pages: int, most_rows: int, earlier: dict[int, Running] | None) -> None:
        groups: dict[tuple[int, ...], list[Row]] = {}
        for row in rows:
            groups.setdefault(row.prompt, []).append(row)
        self.waiting = deque(row for group in groups.values() for row in group)
        held = {page for each in (earlier or {}).values() for page in each.prompt.pages + each.own_pages}
        self.free, self.most_rows = [page for page in range(pages, 0, -1) if page not in held], most_rows
        self.earlier, self.scarce = earlier, earlier is None and pages < pages_wanted(rows, most_rows)
        self.finished: list[Running] = []
        self.prompts: dict[tuple[int, ...], Prompt] = {}
        self.running: list[Running] = []
        self.held_back = False

    def admit(self) -> list[Prompt]:
        """Start the waiting rows that fit, and return the tokens that are not stored yet."""
        fresh, spare = [], sum(map(self._reserve, self.running))
        if self.waiting and self.earlier is None:
            self._drop_idle_prompts(but=self.waiting[0].prompt)
        while self.waiting and len(self.running) < self.most_rows:
            row = self.waiting[0]
            if self.earlier and (before := self.earlier.get(id(row))):
                pages = before.prompt.pages + before.own_pages + self._take(_growth(row, before))
                stored = len(before.row.prompt) + len(before.row.tokens) - 1
                fresh.append(Prompt(row.prompt[:-1], pages, row, before.prompt.shared, stored, list(before.row.routes)))
                self.running.append(Running(self.waiting.popleft(), fresh[-1], []))
                continue
            shared, own = len(row.prompt) - 1, self._own_pages(row)
            if own + _pages(shared) * (row.prompt not in self.prompts) + spare > len(self.free):
                self.held_back = True
                break
            if row.prompt not in self.prompts:
                self.prompts[row.prompt] = Prompt(row.prompt[:-1], self._take(_pages(shared)), row, shared)
                fresh.append(self.prompts[row.prompt])
            self.running.append(started := Running(self.waiting.popleft(), self.prompts[row.prompt], self._take(own)))
            if row.tokens:
                pages = started.prompt.pages + started.own_pages
                fresh.append(Prompt((*row.prompt, *row.tokens[:-1]), pages, row, shared, shared))
            spare += self._reserve(started)
        return fresh

    def grow(self, steps: int) -> bool:
        """Make room for the running rows' next steps, and tell whether any page changed hands."""
        changed = False
        for each in self.running if self.scarce else ():
            if min(each.row.limit, len(each.row.tokens) + each.ahead + steps) <= PAGE * len(each.own_pages):
                continue
            changed, wanted = True, self._own_pages(each.row) - len(each.own_pages)
            while wanted > len(self.free) and self.running[-1] is not each:
                self._step_back()
            if wanted > len(self.free):
                self._drop_idle_prompts()
            if wanted > len(self.free):
                self._step_back()
            else:
                each.own_pages += self._take(wanted)
        return changed

    def finish(self, done: Running) -> None:
        self.running = [other for other in self.running if other is not done]
        if self.earlier is None:
            self.free += done.own_pages
        else:
            self.finished.append(done)

    def _own_pages(self, row: Row, times: int = 1) -> int:
        return _pages(min(row.limit, len(row.tokens) + times * AHEAD) if self.scarce else row.limit)

    def _reserve(self, each: Running) -> int:
        """Kept free, so that a row that starts is not soon sent back."""
        return self._own_pages(each.row, 2) - len(each.own_pages) if self.scarce else 0

    def _step_back(self) -> None:
        newest, self.held_back = self.running.pop(), True
        self.waiting.appendleft(newest.row)
        self.free += newest.own_pages
        self._drop_idle_prompts()

    def _drop_idle_prompts(self, but: tuple[int, ...] | None = None) -> None:
        used = {id(each.prompt) for each in self.running}
        for tokens in [tokens for tokens, prompt in self.prompts.items() if id(prompt) not in used and tokens != but]:
            self.free += self.prompts.pop(tokens).pages

    def _take(self, pages: int) -> list[int]:
        return [self.free.pop() for _ in range(pages)]
