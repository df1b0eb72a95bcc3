"""Where a Hugging Face folder has each of a model's tensors, by the model's own description.

PaddleFormers' models give it as statements for Paddle's checkpoint converter, such as
`q.weight^T, k.weight^T, v.weight^T -> qkv.weight, fused_qkv, num_heads=8, num_key_value_groups=2`.
Only those for loading are read, and saving undoes them. The converter cannot do that, and the
statements for saving are not always whole: Gemma3's name only its first layer.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from passes.errors import CheckpointError
from passes.sharding import Ranges
from transpiler.runtime.regions import Region

Shape = tuple[int, ...]
_PLACEHOLDER = re.compile(r"\$(LAYER|EXPERT)_ID(?!_)")
_WILDCARD = re.compile(r"(\$[A-Z_]*[A-Z]|\*)")
_JOINS = ("fused_qkv", "fused_qkv_old", "fused_ffn")
_SETTINGS = ("axis", "num_heads", "num_key_value_groups", "dtype", "src_dtype", "dst_dtype")
_TURNED, _NOTHING = "^T", "_"


@dataclass(frozen=True)
class FolderPiece:
    """A tensor of the folder, which is a region of one of the model's."""

    key: str
    is_turned: bool
    region: Region

    def shape_for(self, whole: Shape) -> Shape:
        shape = self.region.shape_in(whole)
        return shape[::-1] if self.is_turned else shape


@dataclass(frozen=True)
class _Statement:
    text: str
    sources: list[str]
    targets: list[str]
    join: str | None
    settings: dict[str, str]

    @staticmethod
    def parse(text: str) -> "_Statement":
        left, right = (
            [x.strip() for x in side.split(",") if x.strip()] for side in text.split("->")
        )
        settings = dict(re.split(r"\s*=\s*", word, maxsplit=1) for word in right if "=" in word)
        join = next((word for word in right if word.startswith("fused_")), None)
        targets = [word for word in right if "=" not in word and word != join]
        return _Statement(text, left, targets, join, settings)

    def numbers_for(self, key: str) -> dict[str, str] | None:
        """What its placeholders stand for, if it makes that key."""
        for target in self.targets:
            parts = _WILDCARD.split(target)
            if match := re.fullmatch(r"(\d+)".join(map(re.escape, parts[::2])), key):
                return dict(zip(parts[1::2], match.groups()))
        return None

    def sources_with(self, numbers: Mapping[str, str]) -> list[str]:
        return [_PLACEHOLDER.sub(lambda m: numbers.get(m[0], m[0]), x) for x in self.sources]


def described_pieces(model: Any, shapes: Mapping[str, Shape]) -> dict[str, list[FolderPiece]]:
    """For those of the model's keys that its description names."""
    if not hasattr(model, "_gen_aoa_config"):
        return {}
    statements = [*map(_Statement.parse, model._gen_aoa_config(model.config)["aoa_statements"])]
    found = {}
    for number, statement in enumerate(statements):
        for key, shape in shapes.items():
            if statement.sources == [_NOTHING] or (numbers := statement.numbers_for(key)) is None:
                continue
            sources = statement.sources_with(numbers)
            names = [source.removesuffix(_TURNED) for source in sources]
            regions = _regions(statement, shape)
            if regions is None or any(_is_made(name, statements[:number]) for name in names):
                raise CheckpointError(
                    f"The model describes its `{key}` as `{statement.text}`, which is more than "
                    'renaming, transposing and fusing. Use format="paddle", and convert the '
                    "folder with the model's own from_pretrained and save_pretrained."
                )
            turned = (source.endswith(_TURNED) and len(shape) == 2 for source in sources)
            found[key] = [*map(FolderPiece, names, turned, regions)]
    return found


def _is_made(name: str, earlier: Sequence[_Statement]) -> bool:
    """Whether it is no tensor of the folder as that has it."""
    changing = (each for each in earlier if each.sources != each.targets)
    return bool(_WILDCARD.search(name)) or any(x.numbers_for(name) is not None for x in changing)


def _regions(statement: _Statement, shape: Shape) -> list[Region] | None:
    """One for each source, or None if they are not known."""
    count, settings = len(statement.sources), statement.settings
    is_known = statement.join in (None, *_JOINS) and settings.keys() <= set(_SETTINGS)
    if not is_known or len(statement.targets) > 1 or (len(shape) > 2 and _TURNED in statement.text):
        return None
    if count == 1:  # The joins reorder a fused tensor only for a model that fleet has split.
        return None if statement.join == "fused_qkv" else [Region()]
    axis = int(settings.get("axis", 1))
    if statement.join == "fused_ffn":
        shares, turns = [1, 1], 1
    elif statement.join:
        groups = int(settings["num_key_value_groups"])
        shares = [int(settings["num_heads"]) // groups, 1, 1]
        turns = groups if statement.join == "fused_qkv" else 1
    else:
        return None
    if len(shares) != count or axis >= len(shape) or shape[axis] % (sum(shares) * turns):
        return None
    return [Region(((axis, ranges),)) for ranges in _dealt(shape[axis], shares, turns)]


def _dealt(size: int, shares: Sequence[int], turns: int) -> list[Ranges]:
    """In each turn, each source has a run in proportion to its share."""
    period = size // turns
    bounds = [sum(shares[:n]) * period // sum(shares) for n in range(len(shares) + 1)]
    return [
        tuple((at + start, at + stop) for at in range(0, size, period))
        for start, stop in pairwise(bounds)
    ]
