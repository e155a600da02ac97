"""Imports point down the package's layers, never up."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "src" / "gqda"
LAYERS = [
    {"__init__"},
    {"sklearn", "dask", "onnx", "_skl2onnx", "plot"},
    {"linalg", "cython_linalg", "theory", "datasets", "_config"},
    {"_fit"},
    {"_model"},
    {"_backends"},
    {"_rules"},
    {"_input"},
    {"_kernels", "_simd", "_runtime"},  # compiled modules, which share declarations
    {"_types", "_extras", "_statistics", "_moments", "_sample"},
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
IMPORT = re.compile(
    r"^ *(?:(?:from|c?import) gqda\.(\w+)|from gqda c?import (\([^)]*|.*)|from (\.))", re.MULTILINE
)


def test_imports_only_target_same_or_lower_layer():
    sources = [
        path for path in PACKAGE.rglob("*") if re.fullmatch(r"\.(py[ix]?|px[id])", path.suffix)
    ]
    assert len(sources) > 50
    for path in sources:
        depth = DEPTHS[path.relative_to(PACKAGE).parts[0].partition(".")[0]]
        for module, names, relative in IMPORT.findall(path.read_text(encoding="utf-8")):
            assert not relative, f"{path} has a relative import"
            for name in re.findall(r"\w+", module or names):
                assert DEPTHS.get(name, 0) >= depth, f"{path} imports {name}"
