"""A model's own statements of where a Hugging Face folder has its tensors."""

import types

import numpy as np
import paddle
import pytest

from passes.errors import CheckpointError
from transpiler.checkpoint.folder_keys import FolderKeys


def keys_for(statements, **shapes):
    model = paddle.nn.Layer()
    model.config, model._gen_aoa_config = None, lambda config: {"aoa_statements": statements}
    return FolderKeys(model, {key.replace("_", "."): x for key, x in shapes.items()}, "torch")


def test_numbers_carry_over_from_the_models_key():
    text = "l.$LAYER_ID.e.$EXPERT_ID.w^T -> b.$LAYER_ID.x.$EXPERT_ID, dtype='float32'"
    (piece,) = keys_for([text], b_12_x_3=(2, 5)).pieces_of("b.12.x.3")
    assert (piece.key, piece.shape_for((2, 5))) == ("l.12.e.3.w", (5, 2))


@pytest.mark.parametrize(
    ("join", "wanted"),
    [
        ("fused_qkv", [[0, 1, 4, 5], [2, 6], [3, 7]]),
        ("fused_qkv_old", [[0, 1, 2, 3], [4, 5], [6, 7]]),
    ],
)
def test_heads_lie_by_group_or_by_kind(join, wanted):
    text = f"q, k, v -> all, {join}, num_heads=4, num_key_value_groups = 2, axis=0"
    pieces = keys_for([text], all=(8,)).pieces_of("all")
    assert [each.region.of(np.arange(8)).tolist() for each in pieces] == wanted


def test_a_head_starts_from_the_table_unless_the_folder_has_its_own():
    keys = keys_for(["table -> head", "table -> base.table"], base_table=(2,), head=(2,))
    table, head = (types.SimpleNamespace(key=key) for key in ("table", "head"))
    assert keys.joined({"table": table})[0] == {"base.table": table, "head": table}
    assert keys.joined({"table": table, "head": head})[0] == {"base.table": table, "head": head}
    assert [keys.pieces_of(key)[0].key for key in ("base.table", "head")] == ["table", "head"]


@pytest.mark.parametrize(
    "statements",
    [["a, b -> w, axis=0"], ["a -> w, permute='[1, 0]'"], ["a -> b, c, axis=0", "b -> w"]],
)
def test_what_cannot_be_undone_is_refused(statements):
    with pytest.raises(CheckpointError, match="describes its `w` as"):
        keys_for(statements, w=(4, 4))
