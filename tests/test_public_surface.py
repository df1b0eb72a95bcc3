"""Holds the code to the released surface, and docs/api.md to the code.

Run as a script, this file prints the surface of the `transpiler` that PYTHONPATH leads to.
released_surface.json is that output for release 0.1.0. Write it again only at a release.
"""

import ast
import configparser
import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import pytest

ROOT = Path(__file__).resolve().parents[1]
PINNED = Path(__file__).with_name("released_surface.json")
WITHDRAWN = {
    "passes.ir.Op().runs_on": "`op.runs_on`",
    "passes.ir.Program().shards": "`program.shards`",
    "passes.ir.Program": "`Program(holders=...)`",
}
PAGE = ROOT / "docs/api.md"

# Outside `__all__`: what the manual names, and the errors that a script can catch.
IMPORTS = [
    *(f"passes.ir.{name}" for name in ("Program", "Op", "Type")),
    *(f"passes.errors.{kind}Error" for kind in ("Transpile", "Verification", "Peer")),
    *(f"passes.errors.{name}" for name in ("FeedError", "CheckpointError", "TranspileWarning")),
    "passes.verifier.equivalences.rule",
    *(f"site.{name}" for name in ("op", "input", "output", "value", "accumulated")),
]
# No signature shows the optimizer's keywords, so each is tried with a value.
KEYWORDS = {
    **dict.fromkeys(("accumulate_steps", "num_microbatches", "micro_batch_size"), 2),
    **dict.fromkeys(("pipeline_degree", "chunks", "fuse_grad_size_in_MB", "timeout"), 2),
    **dict.fromkeys(("pipeline", "recompute", "fp16_allreduce"), True),
    **dict.fromkeys(("amp", "gradient_merge", "sharding", "localsgd"), False),
    **{f"{name}_configs": {} for name in ("amp", "gradient_merge", "sharding", "localsgd")},
    "hybrid_configs": {},
    "schedule_mode": "F-then-B",
    "memory_limit": 2**30,
    "plan": "plan.json",
    "loss_reduction": "sum",
    "loss_weight": None,
    "checkpoints": [],
    "passes": [],
}


# Reading the surface. It trains a step and registers a rule, so it has a process of its own.


def live_objects():
    """The objects that users are handed, under the names that docs/api.md gives them."""
    import numpy as np
    import paddle

    import transpiler
    from passes.verifier.equivalences import rule
    from transpiler import fleet

    sites, programs = [], []
    rule("tanh")(lambda site, x: sites.append(site))
    paddle.enable_static()
    fleet.init(is_collective=True)
    loss = paddle.tanh(paddle.nn.Linear(2, 1)(paddle.static.data("x", [-1, 2]))).mean()
    optimizer = fleet.distributed_optimizer(
        paddle.optimizer.SGD(0.1), passes=[lambda program: programs.append(program) or program]
    )
    optimizer.minimize(loss)
    main, executor = paddle.static.default_main_program(), paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    executor.run(main, feed={"x": np.ones((2, 2), "float32")})
    with tempfile.TemporaryDirectory() as folder:
        resumed = transpiler.load_checkpoint(folder, main, missing_ok=True)
        newer = {}
        if hasattr(transpiler, "parallelize"):  # the release has none
            transpiler.save_weights(main, folder)
            newer["transpiler.load_weights()"] = transpiler.load_weights(main, folder)
            paddle.disable_static()
            example = (np.ones((2, 2), "float32"),)
            newer["transpiler.parallelize()"] = transpiler.parallelize(
                paddle.nn.Linear(2, 1), None, example
            )
            paddle.enable_static()
    return {
        **newer,
        "transpiler.BatchSampler()": transpiler.BatchSampler(range(4), 2, 1),
        "transpiler.PipelineOptimizer()": transpiler.PipelineOptimizer(paddle.optimizer.SGD(0.1)),
        "transpiler.TranspileError()": transpiler.TranspileError("message"),
        "transpiler.accelerator()": transpiler.accelerator(),
        "transpiler.last_step()": transpiler.last_step(main),
        "transpiler.layout()": transpiler.layout(main),
        "transpiler.load_checkpoint()": resumed,
        "transpiler.world()": transpiler.world(),
        "transpiler.fleet.distributed_optimizer()": optimizer,
        "transpiler.fleet.metrics": fleet.metrics,
        "transpiler.fleet.util": fleet.util,
        "passes.ir.Program()": programs[0],
        "passes.ir.Op()": programs[0].ops[0],
        "passes.ir.Type()": next(iter(programs[0].types.values())),
        "site": sites[0],
    }


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in ("transpiler", "passes")


def signature_of(thing):
    """The arguments without their annotations; None for a value, or for what is Paddle's."""
    if not (isinstance(thing, functools.partial) or (callable(thing) and is_ours(thing))):
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # a built-in's constructor
        return None
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    bound = getattr(thing, "keywords", {})
    bare = [
        p.replace(annotation=p.empty, default=plain(made.get(p.name, p.default)))
        for p in parameters
        if p.name not in bound
    ]
    text = str(inspect.Signature(bare))
    return None if text == "(*args, **kwargs)" else text  # which says nothing


def plain(default):
    return default.value if isinstance(default, enum.Enum) and isinstance(default, str) else default


def members(thing):
    """Its public attributes, without those that it inherits from Paddle or Python."""
    owners = [thing, *filter(is_ours, type(thing).__mro__)]
    names = {name for owner in owners for name in getattr(owner, "__dict__", ())}
    return {name for name in names if not name.startswith("_")}


def fleet_names():
    """`fleet` has no `__all__`: it offers its own functions, and answers to Paddle's names."""
    from paddle.distributed import fleet as paddles

    from transpiler import fleet

    own = {n for n, value in vars(fleet).items() if inspect.getmodule(value) is fleet}
    return {f"transpiler.fleet.{n}" for n in {*own, *dir(paddles)} if not n.startswith("_")}


def command_surface(command):
    def described(parameter):
        default = parameter.to_info_dict()["default"]
        return {
            "required": parameter.required,
            "default": default if isinstance(default, str | int | float | tuple) else None,
            "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
            "multiple": parameter.multiple,
            "choices": list(getattr(parameter.type, "choices", ())),
        }

    parameters = command.get_params(click.Context(command, help_option_names=["--help"]))
    options = [p for p in parameters if isinstance(p, click.Option)]
    arguments = [p for p in parameters if isinstance(p, click.Argument)]
    return {
        **{f"argument {n}": described(p) for n, p in enumerate(arguments, 1)},
        **{flag: described(p) for p in options for flag in (*p.opts, *p.secondary_opts)},
    }


def surface(also):
    """What is public by its looks, and those of the names `also` that exist."""
    import paddle

    import transpiler
    from transpiler import devices, fleet

    objects = live_objects()
    exported = [
        f"{module.__name__}.{name}"
        for module in (transpiler, fleet, devices)
        for name in getattr(module, "__all__", ())
    ]
    names = {*also, *exported, *IMPORTS, *fleet_names()}
    names |= {f"{o}.{name}" for o in objects.keys() - {"site"} for name in members(objects[o])}
    signatures = {}
    for name in sorted(names):
        owner, _, member = name.rpartition(".")
        with contextlib.suppress(AttributeError, ImportError):
            home = objects[owner] if owner in objects else pkgutil.resolve_name(owner)
            signatures[name] = signature_of(getattr(home, member))
    keywords = []
    for keyword, value in KEYWORDS.items():
        with contextlib.suppress(transpiler.TranspileError, TypeError):
            transpiler.PipelineOptimizer(paddle.optimizer.SGD(0.1), **{keyword: value})
            keywords.append(keyword)
    setup = configparser.ConfigParser()
    setup.read(Path(transpiler.__file__).parents[1] / "setup.cfg")
    scripts = setup["options.entry_points"]["console_scripts"]
    main = pkgutil.resolve_name(re.search(r"(?m)^transpiler = (\S+)", scripts)[1])
    commands = {f"transpiler {name}": each for name, each in main.commands.items()}
    return {
        "exported": exported,
        "signatures": signatures,
        "keywords": keywords,
        "unpacking": {n: list(dict(o)) for n, o in objects.items() if hasattr(type(o), "keys")},
        "commands": {n: command_surface(c) for n, c in {"transpiler": main, **commands}.items()},
    }


# What counts as a break.


def parameters_of(signature):
    """The (name, kind, default) of each, with the default as text, or None if there is none."""
    found = ast.parse(f"def f{signature}: ...").body[0].args
    ordered = [(a.arg, "positional") for a in found.posonlyargs]
    ordered += [(a.arg, "either") for a in found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = ordered + [(a.arg, "keyword") for a in found.kwonlyargs]
    rest = [(stars, "rest", "") for stars, a in (("*", found.vararg), ("**", found.kwarg)) if a]
    return [(*each, d and ast.unparse(d)) for each, d in zip(named, defaults)] + rest


def keeps_calls(old, new):
    if old is None or new is None:
        return old is None
    old, new = parameters_of(old), parameters_of(new)
    before, after = ([p for p in ps if p[1] in ("positional", "either")] for ps in (old, new))
    return (
        set(old) <= set(new)
        and after[: len(before)] == before
        and all(default is not None for *_, default in set(new) - set(old))
    )


def broken_flags(old, new):
    def is_kept(before, after):
        choices = before["choices"]
        allowed = not after["choices"] or (choices and set(choices) <= set(after["choices"]))
        return allowed and {**after, "choices": choices} == before

    changed = [flag for flag in old if flag not in new or not is_kept(old[flag], new[flag])]
    return changed + [flag for flag in new if flag not in old and new[flag]["required"]]


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=1, *, c=2, **rest)", True),
        ("(a, b=1, d=0, *, e=0, c=2, **more)", True),
        ("(a, *, c=2, **rest)", False),
        ("(x, b=1, *, c=2, **rest)", False),
        ("(a, d=0, b=1, *, c=2, **rest)", False),
        ("(a, b=2, *, c=2, **rest)", False),
        ("(a, b, *, c=2, **rest)", False),
        ("(a, *, b=1, c=2, **rest)", False),
        ("(a, /, b=1, *, c=2, **rest)", False),
        ("(a, b=1, *, c=2, d, **rest)", False),
        ("(a, b=1, *, c=2)", False),
        (None, False),
    ],
)
def test_only_optional_arguments_may_be_added(new, is_compatible):
    assert keeps_calls("(a, b=1, *, c=2, **rest)", new) == is_compatible


def test_only_optional_flags_and_choices_may_be_added():
    flag = {"required": False, "default": "a", "choices": ["a", "b"]}
    old = {"--x": flag}
    assert broken_flags(old, {"--x": flag | {"choices": ["c", "b", "a"]}, "--y": flag}) == []
    assert broken_flags(old, {"--y": flag}) == ["--x"]
    assert broken_flags(old, old | {"--y": flag | {"required": True}}) == ["--y"]
    for change in ({"default": "b"}, {"choices": ["a"]}, {"required": True}):
        assert broken_flags(old, {"--x": flag | change}) == ["--x"]


# The code against the release.


@pytest.fixture(scope="module")
def released():
    """Without what has been withdrawn, which the changelog must name."""
    surface, changelog = json.loads(PINNED.read_text()), (ROOT / "CHANGELOG.md").read_text()
    for name, words in WITHDRAWN.items():
        assert words in changelog
        del surface["signatures"][name]
    return surface


@pytest.fixture(scope="module")
def current(released, listed):
    command = [sys.executable, __file__, *released["signatures"], *listed]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_released_names_stay(released, current):
    assert released["signatures"].keys() - current["signatures"].keys() == set()
    assert set(released["exported"]) - set(current["exported"]) == set()


def test_released_calls_work_as_they_did(released, current):
    old, new = released["signatures"], current["signatures"]
    assert {n: (old[n], new.get(n)) for n in old if not keeps_calls(old[n], new.get(n))} == {}
    assert set(released["keywords"]) - set(current["keywords"]) == set()


def test_results_unpack_as_they_did(released, current):
    assert {n: current["unpacking"].get(n) for n in released["unpacking"]} == released["unpacking"]


def test_released_commands_and_flags_stay(released, current):
    old, new = released["commands"], current["commands"]
    assert old.keys() - new.keys() == set()
    assert [(name, flag) for name in old for flag in broken_flags(old[name], new[name])] == []


# docs/api.md against the code.


def page_rows():
    """Each table row: the heading above it, and the pieces of code in each of its cells."""
    heading = None
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            heading = line.strip("# `")
        elif line.startswith("| `"):
            yield heading, [re.findall("`(.+?)`", cell) for cell in line.split("|")[1:-1]]


@pytest.fixture(scope="module")
def listed():
    """The full name of each thing on the page, with its arguments or None."""
    found = {}
    for heading, (first, second, *rest) in page_rows():
        if heading == "Members":
            for member in (*second, *rest[0]):
                name = member.partition("(")[0]
                found[f"{first[0]}.{name}"] = member.removeprefix(name) or None
        elif heading != "Commands":
            found |= {f"{heading}.{name}": next(iter(second), None) for name in first}
    return found


def test_the_page_lists_all_that_is_released_or_exported(released, current, listed):
    signatures = released["signatures"]
    paddles = {n for n in signatures if re.fullmatch(r"transpiler\.fleet\.\w+", n)}
    pinned = {name for name in signatures if signatures[name] or name not in paddles}
    assert {*pinned, *current["exported"]} - listed.keys() == set()
    page = PAGE.read_text(encoding="utf-8")
    assert [keyword for keyword in released["keywords"] if f"`{keyword}`" not in page] == []


def test_the_page_gives_real_names_and_arguments(released, current, listed):
    old, new = released["signatures"], current["signatures"]
    assert listed.keys() - new.keys() == set()
    for name, given in listed.items():
        assert keeps_calls(old.get(name), given) and keeps_calls(given, new[name]), name


def test_the_page_gives_real_commands_and_flags(released, current):
    def flags(commands):
        return {(name, f) for name in commands for f in commands[name] if f.startswith("-")}

    rows = [cells for heading, cells in page_rows() if heading == "Commands"]
    page = flags({names[0]: [*words, "--help"] for names, words, _ in rows})
    assert flags(released["commands"]) - page == set()
    assert page - flags(current["commands"]) == set()


def test_the_links_of_the_page_lead_somewhere():
    page = PAGE.read_text(encoding="utf-8")
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page)
    assert links
    for file, anchor in links:
        headings = re.findall("(?m)^#+ (.*)", (ROOT / "docs" / file).read_text(encoding="utf-8"))
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        found = surface(also=sys.argv[1:])
    print(json.dumps(found, indent=1))
