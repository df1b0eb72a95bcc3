"""Trains a small detector whose label assigner is NumPy, on pictures of coloured boxes.

transpiler run -n 2 examples/train_detector.py

Each picture has its own number of boxes, and the loss goes through them in Python. The network
stays pipelined, and the loss runs once a step as an eager region. `transpiler plan` shows both.
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import transpiler

SIZE, STRIDE, CLASSES, ROWS, STEPS = 32, 4, 3, 16, 300
CANDIDATES = 4  # the cells that the assigner gives each box
_steps = np.arange(STRIDE / 2, SIZE, STRIDE, dtype="float32")
CENTRES = np.stack(np.meshgrid(_steps, _steps), -1).reshape(-1, 2)  # of the cells, as x and y


def block(inputs, outputs, stride=1):
    convolution = nn.Conv2D(inputs, outputs, 3, stride, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.Silu())


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 32), block(32, 32))
        self.head = nn.Conv2D(32, CLASSES + 4, 1)

    def forward(self, pictures):
        """For each cell: the logits of the classes, and a box by its corners."""
        cells = self.head(self.body(pictures)).flatten(2).transpose([0, 2, 1])
        reach, centres = STRIDE * F.softplus(cells[..., CLASSES:]), paddle.to_tensor(CENTRES)
        boxes = paddle.concat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        return cells[..., :CLASSES] - 2, boxes


def overlaps(box, others):
    """Intersection over union."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return shared / (areas - shared)


def assign(predicted, boxes):
    """For each box, the cells within it whose predictions fit it best."""
    for box in boxes:
        inside = np.flatnonzero(((box[:2] < CENTRES) & (box[2:] > CENTRES)).all(1))
        yield inside[np.argsort(-overlaps(box, predicted[inside]))[:CANDIDATES]]


def detection_loss(model, batch):
    logits, predicted = model(batch["pictures"])
    classes, corners = np.zeros(logits.shape, "float32"), np.zeros(predicted.shape, "float32")
    for row, (boxes, labels) in enumerate(zip(batch["boxes"], batch["labels"])):
        chosen = assign(predicted[row].numpy(), boxes.numpy())
        for cells, box, label in zip(chosen, boxes.numpy(), labels.numpy()):
            classes[row, cells], corners[row, cells] = np.eye(CLASSES)[label], box
    is_assigned = paddle.to_tensor(classes.max(-1, keepdims=True))
    naming = F.binary_cross_entropy_with_logits(logits, paddle.to_tensor(classes), reduction="sum")
    placing = ((predicted - paddle.to_tensor(corners)).abs() * is_assigned).sum() / (4 * STRIDE)
    return (naming + placing) / is_assigned.sum()


def draw(rng, rows):
    """A box's class is its colour."""
    batch = {"pictures": np.zeros((rows, 3, SIZE, SIZE), "float32"), "boxes": [], "labels": []}
    for picture in batch["pictures"]:
        labels = rng.permutation(CLASSES)[: rng.integers(1, CLASSES + 1)]
        starts = rng.integers(0, SIZE - 14, (len(labels), 2))
        boxes = np.hstack([starts, starts + rng.integers(8, 15, starts.shape)])
        for (left, top, right, bottom), label in zip(boxes, labels):
            picture[label, top:bottom, left:right] = 1
        batch["boxes"].append(boxes.astype("float32"))
        batch["labels"].append(labels)
    return batch


def recall(trainer, batch):
    """The share of boxes that the best cell for their class has found."""
    logits, predicted = trainer.predict((batch["pictures"],))
    found = [
        overlaps(box, predicted[row, [logits[row, :, label].argmax()]])[0] > 0.5
        for row, pair in enumerate(zip(batch["boxes"], batch["labels"]))
        for box, label in zip(*pair)
    ]
    return np.mean(found)


def main():
    paddle.seed(0)
    model, held_out = Detector(), draw(np.random.default_rng(0), ROWS)
    optimizer = paddle.optimizer.AdamW(3e-3, parameters=model.parameters())
    trainer = transpiler.parallelize(
        model, optimizer, held_out, loss=detection_loss, pipeline_degree=2, accumulate_steps=4
    )
    rng = np.random.default_rng(1 + transpiler.layout(trainer).replica)
    for step in range(1, STEPS + 1):
        loss = trainer.step(draw(rng, ROWS))
        if step % 50 == 0:
            found = recall(trainer, held_out)
            if transpiler.world().is_primary:
                print(f"step {step}: loss {loss:.3f}, recall {found:.2f}")


if __name__ == "__main__":
    main()
