"""List the benchmarks."""

import ast
from pathlib import Path

FOOTER = """
Run them from the repository root. Each takes --help.
To compare two commits: cd bench && asv continuous main HEAD"""


def list_benchmarks():
    """Yield the name and summary line of each module that defines `main`.

    The modules are parsed, not imported, so their dependencies need not be installed.
    """
    for package in ("speed", "accuracy"):
        for path in sorted(Path(__file__).with_name(package).glob("[!_]*.py")):
            module = ast.parse(path.read_text(encoding="utf-8"))
            if any(getattr(node, "name", None) == "main" for node in module.body):
                yield f"bench.{package}.{path.stem}", ast.get_docstring(module).splitlines()[0]


def main():
    for name, summary in list_benchmarks():
        print(f"python -m {name:<26} {summary}")
    print(FOOTER)


if __name__ == "__main__":
    main()
