"""Fails if modules within a crate import each other in a cycle.

A name that is re-exported counts as an import of the module that defines it. Tests are left out.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Name = tuple[str, ...]

USE = re.compile(r"^ *(pub(?:\(\w+\))? )?use (\w+::[^;]+);", re.MULTILINE)
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
TESTS = re.compile(r"#\[cfg\(.*\btest\b.*\)\]\n(?:pub\S* )?mod \w+ \{")


def expand(tree: str) -> Iterator[Name]:
    """The paths of a `use` tree."""
    prefixes = [""]
    for name, mark in re.findall(r"([\w:*]*)(?: as \w+)?\s*([{},]|$)", tree):
        if mark == "{":
            prefixes.append(prefixes[-1] + name)
        elif name:
            yield tuple((prefixes[-1] + name).removesuffix("::self").split("::"))
        if mark == "}":
            prefixes.pop()


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Name, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            if "tests" not in parts:
                module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
                self.code[module] = re.sub(
                    r"//.*", "", TESTS.split(file.read_text())[0]
                )

    def absolute(self, module: Name, path: Name) -> Name | None:
        """A path from the crate's root, unless it leads out of the crate."""
        if path[0] == "crate":
            return path[1:]
        if path[0] in ("self", "super"):
            steps_up = path.count("super")
            return module[: len(module) - steps_up] + path[max(steps_up, 1) :]
        return module + path if (*module, path[0]) in self.code else None

    def uses(self, module: Name) -> Iterator[tuple[bool, Name]]:
        """Each path within the crate that a module uses, with whether it re-exports it."""
        for visibility, tree in USE.findall(self.code[module]):
            for path in expand(tree):
                if found := self.absolute(module, path):
                    yield bool(visibility), found

    def definer(self, path: Name) -> Name:
        depth = max(
            depth for depth in range(len(path) + 1) if path[:depth] in self.code
        )
        module = path[:depth]
        for _, used in self.uses(module):
            if used[-1:] == path[depth : depth + 1] and used != path:
                return self.definer(used)
        return module

    def imports(self, module: Name) -> set[Name]:
        body = USE.sub("", self.code[module])
        words = set(re.findall(r"\w+", body))
        paths = [
            path
            for is_pub, path in self.uses(module)
            if not is_pub or path[-1] in words
        ]
        for written in PATH.findall(body):
            if found := self.absolute(module, tuple(written.split("::"))):
                paths.append(found)
        return {self.definer(path) for path in paths} - {module}


def main() -> int:
    status = 0
    for source in [
        *Path().glob("services/*/src"),
        Path("kernels/src"),
        Path("loadtest/src"),
    ]:
        crate = Crate(source)
        graph = {module: crate.imports(module) for module in crate.code}
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = " <- ".join(
                "::".join(("crate", *module)) for module in error.args[1]
            )
            print(f"{source} has an import cycle: {cycle}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
