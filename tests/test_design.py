"""Facts that have one home stay there."""

import ast
import re
from collections import Counter
from dataclasses import is_dataclass
from pathlib import Path

from passes.ops.inserted import DECLARED
from passes.ops.registry import RULES
from passes.schema import options_in
from passes.settings import Settings
from transpiler.compat.patches import PATCHES

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in ("passes", "transpiler")
    for path in (ROOT / package).rglob("*.py")
}


def test_a_class_name_has_one_meaning():
    classes = (n for text in SOURCES.values() for n in ast.parse(text).body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_analyses_and_general_passes_ask_rules_and_do_not_compare_paddles_names():
    """Control flow is part of the IR. A pattern rewrite names its ops, and lowering its kernels."""
    general = ("passes/analysis", "passes/planner", "passes/rewrites")
    patterns = (
        "passes/rewrites/cpu",
        "passes/rewrites/graph/attention_calls",
        "passes/rewrites/graph/heads",
    )
    paddles, found = RULES.keys() - DECLARED.keys() - {"if", "while", "pylayer"}, []
    for path, text in SOURCES.items():
        if path.startswith(general) and not path.startswith(patterns):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(".type"):
                    names = {
                        each.value for each in ast.walk(node) if isinstance(each, ast.Constant)
                    }
                    found += [(path, name) for name in names & paddles]
    assert found == []


def test_the_manual_shows_the_table_of_patches():
    page = (ROOT / "docs" / "patches.md").read_text()
    expected = []
    for when, patches in PATCHES.items():
        expected.append(f"## {when}")
        for owners, attribute, handler, reason in patches:
            patched = ", ".join(f"`{owner}.{attribute}`" for owner in owners.split())
            patched = patched.replace("|", r"\|")
            module = handler.__module__.removeprefix("transpiler.")
            expected.append(f"| {patched} | `{module}.{handler.__name__}` | {reason} |")
    assert re.findall(r"^(?:## |\| `).*", page, re.MULTILINE) == expected


def defaults(schema=Settings, prefix=""):
    for name, option in options_in(schema).items():
        if is_dataclass(option.default):
            yield from defaults(option.default, f"{name}.")
        else:
            yield prefix + name, option.default


def test_the_manual_lists_each_setting_with_its_default():
    page = (ROOT / "docs" / "settings.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| `(.*?)` \|", page, re.MULTILINE)
    assert {name: ast.literal_eval(default) for name, default in rows} == dict(defaults())
    for option in options_in(Settings).values():
        assert all(f"`{field}`" in page for field in option.metadata["strategy"])
