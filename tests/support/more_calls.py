"""Calls that reach the ops, and the uses of them, that Paddle's docstrings do not."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops as ops
from paddle import linalg, nn, optimizer
from paddle.vision import ops as vision

from tests.support.api_calls import call


def _step(make):
    def minimize(x):
        weight = paddle.create_parameter(x.shape, "float32")
        gradient = paddle.assign(x)
        make().apply_gradients([(weight, gradient)])

    return minimize


def _written(x, value):
    x = x * 2
    x[:, 1:3] = value
    return x


def more_calls():
    rng = np.random.default_rng(0)

    def real(*shape):
        return rng.uniform(0.1, 0.9, shape).astype("float32")

    def whole(high, *shape, dtype="int64"):
        return rng.integers(0, high, shape).astype(dtype)

    x, cube, image, volume = real(3, 4), real(3, 4, 5), real(3, 4, 6, 6), real(3, 2, 4, 4, 4)
    square = real(3, 4, 4)
    positive = square @ square.transpose(0, 2, 1) + np.eye(4, dtype="float32")
    boxes = np.concatenate([real(3, 2), 2 + real(3, 2)], 1)
    lengths = np.array([4, 2, 3])
    table = {
        **{
            name: (getattr(F, name), x)
            for name in ("gelu", "softplus", "log_sigmoid", "swiglu", "label_smooth", "normalize")
        },
        **{
            name: (getattr(paddle, name), cube)
            for name in "triu tril bernoulli poisson standard_gamma empty_like diag_embed".split()
        },
        **{
            name: (getattr(linalg, name), positive)
            for name in "cholesky inv det slogdet eig eigh eigvals eigvalsh svd svdvals qr lu "
            "matrix_rank".split()
        },
        **{
            f"{name} {mode}": (
                lambda v, mode=mode, name=name: F.interpolate(
                    v, scale_factor=2, mode=mode, data_format=name
                ),
                v,
            )
            for name, mode, v in [
                ("NCW", "linear", cube),
                ("NCHW", "bicubic", image),
                ("NHWC", "bilinear", image),
                ("NCDHW", "trilinear", volume),
            ]
        },
        **{
            name: (_step(lambda name=name: getattr(optimizer, name)(0.01)), x)
            for name in "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp NAdam RAdam "
            "Rprop Lamb ASGD".split()
        },
        **{
            f"{name} {axis} {keepdim}": (
                partial(getattr(paddle, name), axis=axis, keepdim=keepdim),
                cube,
            )
            for name in "sum mean max logsumexp argmax prod median nanmedian mode".split()
            for axis, keepdim in [(1, True), (-1, False), (0, False)]
        },
        "median min": (lambda v: paddle.median(v, 1, mode="min"), cube),
        "kthvalue": (lambda v: paddle.kthvalue(v, 2, 1), cube),
        "var": (lambda v: ops.var(v, [1], False, True, 1.0), cube),
        "std": (lambda v: ops.std(v, [1], False, True, 1.0), cube),
        "nansum": (lambda v: ops.nansum(v, [1], paddle.float32, False), cube),
        "norms": (
            lambda v: [
                ops.squared_l2_norm(v),
                ops.l1_norm(v),
                ops.clip_by_norm(v, 0.5),
                ops.mean_all(v),
            ],
            x,
        ),
        "norm": (lambda v: ops.norm(v, 1, 1e-6, False), cube),
        "renorm": (lambda v: paddle.renorm(v, 2.0, 0, 0.5), cube),
        "dist": (lambda a, b: [paddle.dist(a, b, 1), paddle.dist(a, b, 2)], x, real(3, 4)),
        "flip": (lambda v: [paddle.flip(v, 1), ops.reverse(v, [2])], cube),
        "rint": (lambda v: [ops.rint(v * 9), ops.fill(v, 2.0)], x),
        "trunc_divide": (ops.trunc_divide, x * 9, real(3, 4)),
        "masked_fill": (lambda v, m: paddle.masked_fill(v, m, 2.0), x, x > 0.5),
        "index_add": (lambda v, i, u: paddle.index_add(v, i, 1, u), x, whole(4, 2), real(3, 2)),
        "take some": (lambda v, i: paddle.take_along_axis(v, i, 1, False), x, whole(4, 1, 2)),
        "set a number": (lambda v: _written(v, 2.0), x),
        "set a row": (partial(_written, value=real(2)), x),
        "set an array": (partial(_written, value=real(3, 2)), x),
        "set a tensor": (_written, x, real(3, 2)),
        "crop": (lambda v: paddle.crop(v, [-1, 2], [0, 1]), x),
        "stft": (lambda v, w: ops.stft(v, w, 4, 2, False, True), real(3, 8), real(4)),
        "einsum": (lambda a, b: paddle.einsum("bij,bi->bj", a, b), cube, x),
        "linear_v2": (lambda v, w, b: ops.linear_v2(v, w, b, False), cube, real(5, 2), real(2)),
        "kron": (paddle.kron, x, real(1, 2)),
        "cross": (paddle.cross, real(5, 3, 3), real(5, 3, 3)),
        "matrix_power": (lambda m: linalg.matrix_power(m, 2), square),
        "rank tol": (
            lambda m, t: [linalg.matrix_rank(m, t), linalg.matrix_rank(m, atol=t, rtol=t * 0.1)],
            positive,
            real(3),
        ),
        "solve": (linalg.solve, positive, real(3, 4, 2)),
        "solve vectors": (linalg.solve, positive, real(4)),
        "solve many vectors": (linalg.solve, positive, x),
        "triangular_solve": (linalg.triangular_solve, positive, real(3, 4, 2)),
        "cholesky_solve": (linalg.cholesky_solve, real(3, 4, 2), positive),
        "lstsq": (linalg.lstsq, positive, real(3, 4, 2)),
        "lu_unpack": (lambda m: linalg.lu_unpack(*linalg.lu(m)), positive),
        "lu_solve": (lambda b, m: linalg.lu_solve(b, *linalg.lu(m)), real(3, 4, 2), positive),
        "fill_diagonal": (lambda m, d: ops.fill_diagonal_tensor(m, d, 0, 1, 2), square, x),
        "diag_embed first": (lambda v: paddle.diag_embed(v, 0, 0, 2), cube),
        "multinomial": (paddle.multinomial, x),
        "binomial": (paddle.binomial, whole(9, 3, 4).astype("float32"), x),
        "dirichlet": (ops.dirichlet, x),
        "drawn like": (
            lambda v: [ops.exponential_(v * 1, 1.0), ops.gaussian_inplace(v, 0, 1, 0)],
            x,
        ),
        "batch_size_like": (
            lambda v: ops.full_batch_size_like(
                v, [2, 1], paddle.float32, 1.0, 0, 1, paddle.CPUPlace()
            ),
            x,
        ),
        "sequence_mask": (lambda n: F.sequence_mask(n, 5), lengths),
        "accuracy": (paddle.metric.accuracy, x, whole(4, 3, 1)),
        "depthwise": (
            lambda v, w: ops.depthwise_conv2d(v, w, [1, 1], [0, 0], "EXPLICIT", 4, [1, 1], "NCHW"),
            image,
            real(4, 1, 3, 3),
        ),
        "depthwise transposed": (lambda v: nn.Conv2DTranspose(4, 4, 3, groups=4)(v), image),
        "lstm": (lambda v, n: nn.LSTM(5, 2, 2, "bidirect")(v, sequence_length=n), cube, lengths),
        "gru": (lambda v: nn.GRU(5, 2)(v), cube),
        "frozen batch norm": (lambda v: nn.BatchNorm2D(4, use_global_stats=True)(v), image),
        "channels last": (
            lambda v: [
                nn.GroupNorm(2, 6, data_format="NHWC")(v),
                F.avg_pool2d(v, 2, data_format="NHWC"),
                nn.BatchNorm2D(6, data_format="NHWC")(v),
            ],
            image,
        ),
        "layer norm": (lambda v: nn.LayerNorm(5)(v), cube),
        "spectral norm": (lambda w: nn.SpectralNorm([3, 4])(w), x),
        "encoder": (lambda v: nn.TransformerEncoderLayer(4, 2, 8)(v), square),
        "hsigmoid": (lambda v, y: nn.HSigmoidLoss(4, 5)(v, y), x, whole(5, 3, 1)),
        "nll": (lambda v, y: F.nll_loss(v, y, ignore_index=0), x, np.array([1, 0, 2])),
        "edit_distance": (
            lambda a, b, m, n: ops.edit_distance(a, b, m, n, False),
            whole(3, 3, 4),
            whole(3, 3, 4),
            lengths,
            lengths[::-1],
        ),
        "grid_sample": (F.grid_sample, image, real(3, 2, 2, 2)),
        "deformable": (
            lambda v, o, w, m: vision.deform_conv2d(v, o, w, mask=m),
            image,
            real(3, 18, 4, 4),
            real(2, 4, 3, 3),
            real(3, 9, 4, 4),
        ),
        "yolo_box": (
            lambda v, n: vision.yolo_box(v, n, [2, 3], 1, 0.01, 2),
            real(3, 6, 4, 4),
            8 + whole(2, 3, 2, dtype="int32"),
        ),
        "yolo_loss": (
            lambda v, b, y: vision.yolo_loss(v, b, y, [2, 3], [0], 1, 0.7, 2),
            real(3, 6, 4, 4),
            real(3, 2, 4),
            whole(1, 3, 2, dtype="int32"),
        ),
        "roi_align": (
            lambda v, b, n: vision.roi_align(v, b, n, 2),
            image,
            boxes,
            np.ones(3, "int32"),
        ),
        "encode boxes": (lambda p, t: vision.box_coder(p, [1.0] * 4, t), boxes, boxes[:2] + 1),
        "decode boxes": (
            lambda p, t: vision.box_coder(p, [1.0] * 4, t, "decode_center_size", axis=1),
            boxes,
            real(3, 2, 4),
        ),
        "prior_box": (lambda v, i: vision.prior_box(v, i, [2.0]), image, real(3, 3, 8, 8)),
        "send_ue_recv": (
            lambda v, e, a, b: paddle.geometric.send_ue_recv(v, e, a, b),
            x,
            real(5, 4),
            whole(3, 5),
            whole(3, 5),
        ),
        "fake quantize": (lambda v: ops.fake_quantize_dequantize_abs_max(v, 8, 1), x),
    }
    return [call(name, *each) for name, each in table.items()]
