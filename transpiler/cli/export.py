"""`transpiler export`: a checkpoint's weights as one file."""

from pathlib import Path

import click


@click.command()
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--replica",
    default=0,
    metavar="R",
    help="Whose copy to take of what differs between replicas, such as batch-norm statistics.",
)
def export(checkpoint: Path, file: Path, replica: int) -> None:
    """Write a checkpoint's weights to one file for plain Paddle.

    CHECKPOINT is a folder from save_checkpoint. FILE ends in .pdparams or .safetensors.
    """
    from transpiler.checkpoint.exporting import export_weights

    step, count = export_weights(checkpoint, file, replica)
    click.echo(f"Wrote {count} tensors from step {step} to {click.format_filename(file)}")
