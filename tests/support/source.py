"""The library's source as syntax trees, for the tests that read it."""

import ast
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Module:
    name: str
    path: Path
    tree: ast.Module

    @property
    def package(self):
        return self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]

    def place(self, node):
        return f"{self.path.relative_to(ROOT)}:{node.lineno}"

    def imports(self):
        """Yield each import statement, wherever it is, with the full dotted name of each thing that it imports."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from ((node, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), self.package)
                yield from ((node, f"{origin}.{alias.name}") for alias in node.names)


@cache
def modules():
    """Return every module by the name that it is installed under."""
    found = {}
    for folder, package in (("trainer_ext", "trainer_ext"), ("kernels", "trainer_ext.kernels")):
        for path in sorted((ROOT / folder).rglob("*.py")):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            if not (ROOT / folder / parts[0]).is_symlink():
                name = ".".join([package, *parts]).removesuffix(".__init__")
                found[name] = Module(name, path, ast.parse(path.read_text(encoding="utf-8")))
    return found
