"""The rollouts of one generation batch, over all its turns."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..rollout.engine import KeptPages
from ..rollout.sampling import Row, row_key


@dataclass
class Turns:
    """`stream` names this batch among all of a run. `first_row` is this process's place in it."""

    stream: tuple[object, ...]
    first_row: int
    kept: KeptPages | None = None
    turns: list[list[Row]] = field(default_factory=list)

    def start(self, prompts: list[tuple[int, ...]], limits: list[int]) -> list[Row]:
        """The next turn's rows. A later turn's prompt is routed as the earlier turns routed it."""
        rows = []
        for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            known = self._routes(prompt) if self.turns else None
            key = row_key(*self.stream, self.first_row + index, len(self.turns))
            rows.append(Row(prompt, key, limit, routes=[] if known is None else [known]))
        self.turns.append(rows)
        return rows

    def routes(self, prompts: list[list[int]], completions: list[list[int]]) -> list[Tensor] | None:
        """[tokens, layers, K] for each finished row, or None if some row has none."""
        if len(self.turns) == 1 and [row.tokens for row in self.turns[0]] == completions:
            found = [torch.cat(row.routes) if row.routes else None for row in self.turns[0]]
        else:
            found = [self._routes((*p, *c)) for p, c in zip(prompts, completions, strict=True)]
        return None if any(each is None for each in found) else found  # type: ignore[return-value]

    def _routes(self, tokens: tuple[int, ...]) -> Tensor | None:
        """From the row that went furthest along `tokens`. TRL may have cut a row short, or added to it."""
        best, reach = None, 0
        for row in (row for turn in self.turns for row in turn if row.routes):
            length = min(len(tokens), len(row.prompt) + len(row.tokens))
            if length > reach and tokens[:length] == (*row.prompt, *row.tokens)[:length]:
                best, reach = row, length
        return torch.cat(best.routes)[:reach] if best else None
