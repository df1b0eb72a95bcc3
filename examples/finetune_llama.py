"""Fine-tunes a Llama from Hugging Face on a text file, and saves a folder that transformers loads.

pip install ".[llama]"  # in a clone: adds huggingface_hub and tokenizers
transpiler run -n 2 examples/finetune_llama.py -- --text my.txt --output tuned
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import paddle
from huggingface_hub import snapshot_download
from llama import Config, Llama
from rich.progress import MofNCompleteColumn, Progress
from texts import count, read_rows
from tokenizers import Tokenizer

import transpiler

BESIDE_THE_WEIGHTS = ["generation_config.json", "tokenizer*", "special_tokens_map.json"]
BESIDE_THE_WEIGHTS += ["chat_template.jinja", "vocab.json", "merges.txt"]


def parser():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, help="a text file; without one, Python's language reference")
    add("--encoding", default="utf-8-sig", help="of the text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a local folder")
    add("--output", type=Path, default=Path("tuned"), help="for the weights and the checkpoint")
    add("--steps", type=count, default=20, help="training steps, with those already taken")
    add("--save-every", type=count, default=10, help="steps between checkpoints")
    add("--rows", type=count, default=4, help="rows in a replica's batch")
    add("--length", type=count, default=64, help="tokens in a row")
    add("--micro-batches", type=count, default=4, help="in a step")
    add("--stages", type=count, default=2, help="ranks in a pipeline")
    add("--rate", type=float, default=5e-5, help="the learning rate")
    add("--held-out", type=count, default=8, help="rows at the text's end to evaluate on")
    return parser


def find_model(name):
    if Path(name).is_dir():
        return Path(name)
    wanted = ["config.json", "model*.safetensors*", *BESIDE_THE_WEIGHTS]
    return Path(snapshot_download(name, allow_patterns=wanted))


def as_batch(rows):
    return {"input_ids": rows[:, :-1], "labels": rows[:, 1:]}


def settings_to_copy(source, target):
    """What transformers needs beside the weights, which become float32. It replaces no file."""
    if target.exists() and source.samefile(target):
        return {}
    config = json.loads((source / "config.json").read_bytes())
    config |= {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
    files = (file for pattern in BESIDE_THE_WEIGHTS for file in source.glob(pattern))
    contents = {file.name: file.read_bytes() for file in files}
    contents["config.json"] = json.dumps(config, indent=2).encode()
    for name, content in contents.items():
        # A copy that was cut short is finished.
        if (target / name).exists() and not content.startswith((target / name).read_bytes()):
            raise ValueError(f"{target / name} is not this model's. Give another --output.")
    return contents


def copy_settings(contents, source, target):
    for name, content in contents.items():
        if not (target / name).exists():
            (target / name).touch((source / name).stat().st_mode & 0o666 | 0o600)
        if (target / name).read_bytes() != content:
            (target / name).write_bytes(content)


def main():
    options, world = parser().parse_args(), transpiler.world()
    say = print if world.is_primary else lambda message: None
    try:
        folder = find_model(options.model)
        config, settings = Config.read(folder), settings_to_copy(folder, options.output)
        training, held_out = read_rows(options, Tokenizer.from_file(str(folder / "tokenizer.json")))
    except (OSError, ValueError) as error:
        parser().exit(2, f"error: {error}\n")

    with paddle.LazyGuard():  # no rank ever holds the whole model
        model = Llama(config)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    trainer = transpiler.parallelize(
        model,
        paddle.optimizer.AdamW(options.rate, parameters=model.parameters(), grad_clip=clip),
        as_batch(training[: options.rows]),
        pipeline_degree=options.stages,
        accumulate_steps=options.micro_batches,
        micro_batch_size=math.ceil(options.rows / options.micro_batches),
    )
    checkpoint = options.output / "checkpoint"
    done, _ = transpiler.load_checkpoint(checkpoint, trainer, missing_ok=True)
    if done:
        say(f"resumed after step {done}")
    else:
        transpiler.load_weights(trainer, folder, format="torch")

    say(f"held-out loss before: {trainer.evaluate(as_batch(held_out)):.5f}")
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, disable=not world.is_primary) as progress:
        bar = progress.add_task("training", total=options.steps, completed=done)
        for step in range(done + 1, options.steps + 1):
            # The rows depend on the step alone, so a resumed run sees what it would have seen.
            generator = np.random.default_rng([step, transpiler.layout(trainer).replica])
            loss = trainer.step(as_batch(generator.choice(training, options.rows, replace=False)))
            progress.update(bar, advance=1, description=f"loss {loss:.3f}")
            stop = world.stop_requested()  # SIGTERM or SIGUSR1, on any rank
            if stop or step % options.save_every == 0 or step == options.steps:
                transpiler.save_checkpoint(checkpoint, trainer)
            if stop:
                return
    say(f"held-out loss after: {trainer.evaluate(as_batch(held_out)):.5f}")

    transpiler.save_weights(trainer, options.output, format="torch")
    if world.is_primary:
        copy_settings(settings, folder, options.output)
    say(f"saved: AutoModelForCausalLM.from_pretrained({str(options.output)!r})")


if __name__ == "__main__":
    main()
