"""Holds the rule of who may import what."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_passes_imports_only_the_standard_library_and_networkx():
    allowed = {*sys.stdlib_module_names, "networkx", "passes"}
    found = {(p, name) for p in (ROOT / "passes").rglob("*.py") for name in imported_packages(p)}
    assert found
    assert [(path, name) for path, name in found if name not in allowed] == []


def test_a_plain_import_leaves_paddle_unloaded():
    code = "import sys, transpiler; transpiler.TranspileError; sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_paddle_3_3_0_is_not_accepted():
    """A fresh install of it cannot set `strategy.pipeline_configs`."""
    assert "paddlepaddle>=3.3.1," in (Path(__file__).parents[1] / "setup.cfg").read_text()
