"""Sampling and detection."""

from passes.ir import Op
from passes.ops.dims import Dims, Types
from passes.ops.registry import fixed, rule

fixed("grid_sample", "b c *, b * -> b c *")
fixed("deformable_conv", "b *, b * -> b *", {"mask": "b *"})
fixed("yolo_box", "b *, b _ -> b *, b *")
fixed("yolo_loss", "b *, b *, b * -> b", {"gt_score": "b *"})
fixed("affine_grid", "b _ _ -> b *")
# A row is a frame, and takes channels from its neighbours.
fixed("temporal_shift", "...! -> ...")
# The boxes of all images lie along one axis, and another operand says whose they are.
fixed("roi_align roi_pool psroi_pool distribute_fpn_proposals generate_proposals", "* -> *")
fixed("nms matrix_nms decode_jpeg", "* -> *")


@rule("prior_box")
def _prior_box(op: Op, types: Types) -> Dims:
    return Dims((), (), unread=(0, 1))


@rule("box_coder")
def _box_coder(op: Op, types: Types) -> Dims:
    prior = "m" if op.attrs["code_type"].startswith("encode") or not op.attrs["axis"] else "n"
    target = "n _" if op.attrs["code_type"].startswith("encode") else "n m _"
    return Dims.parse(
        "-> n m _", prior_box=f"{prior} _", prior_box_var=f"{prior} _", target_box=target
    )
