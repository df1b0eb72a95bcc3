"""Fine-tunes a Llama from Hugging Face on chats, and saves a folder that transformers loads.

pip install ".[llama]"  # in a clone
transpiler run -n 2 examples/finetune_llama.py -- --chats my.jsonl --output tuned
"""

import argparse
import contextlib
import logging
import math
import sys
from pathlib import Path

import numpy as np
import paddle
from chats import IGNORED, ChatFormat, chat_rows, padded, questions_on_python, read_chats
from huggingface_hub import snapshot_download
from llama import Config, Llama
from lora import WithAdapters
from rich.progress import MofNCompleteColumn, Progress
from tensorboardX import SummaryWriter
from texts import count, read_rows
from tokenizers import Tokenizer

import transpiler

DOWNLOADED = ["*.json", "model*.safetensors", "tokenizer*", "chat_template.jinja", "merges.txt"]
BFLOAT16 = {"amp": True, "amp_configs": {"use_pure_fp16": True, "use_pure_bf16": True}}


def parser():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, add_data = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_data("--chats", type=Path, help="JSON Lines; without them, questions on Python")
    add_data("--text", type=Path, help="a text file, to learn all of in place of chats")
    add("--encoding", default="utf-8-sig", help="of that file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a local folder")
    add("--output", type=Path, default=Path("tuned"), help="for the weights and the checkpoint")
    add("--steps", type=count, default=20, help="training steps, with those already taken")
    add("--save-every", type=count, default=10, help="steps between evaluations and checkpoints")
    add("--rows", type=count, default=4, help="rows in a replica's batch")
    add("--length", type=count, help="the most tokens in a row: 128 of a chat, 64 of a text")
    add("--micro-batches", type=count, default=4, help="in a step")
    add("--stages", type=count, default=2, help="in a pipeline")
    add("--tensor-ranks", type=count, default=1, help="that split each stage's matrices")
    add("--lora", type=count, metavar="RANK", help="train adapters of this rank, and merge them")
    add("--bfloat16", action="store_true", help="compute in it, which only a GPU does faster")
    add("--rate", type=float, help="the learning rate: 5e-5, or with --lora 5e-4")
    add("--held-out", type=count, default=8, help="rows at the data's end to evaluate on")
    add("--sample", type=int, default=32, help="tokens to generate at the end, from a whole model")
    return parser


def find_model(name):
    if Path(name).is_dir():
        return Path(name)
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Paddle has lowered it for all
    return Path(snapshot_download(name, allow_patterns=DOWNLOADED, ignore_patterns="*/*"))


def read_data(options, folder, tokenizer):
    """The training rows, the held-out rows, a prompt from those, and the end token."""
    options.length = options.length or (64 if options.text else 128)
    if options.text:
        training, held_out = (
            [(x[:-1], x[1:]) for x in rows] for rows in read_rows(options, tokenizer)
        )
        return training, held_out, held_out[0][0][:16].tolist(), None
    chats = read_chats(options.chats, options.encoding) if options.chats else questions_on_python()
    chat_format = ChatFormat(folder, tokenizer)
    rows = chat_rows(chats, chat_format, options.length)
    if len(rows) < (needed := options.rows + options.held_out):
        raise ValueError(
            f"{len(rows)} of {len(chats)} chats have an answer within {options.length} tokens, and "
            f"{needed} are needed. Give more, raise --length, or lower --held-out or --rows."
        )
    if len(rows) < len(chats) and transpiler.world().is_primary:
        print(f"left out {len(chats) - len(rows)} chats with no answer in {options.length} tokens")
    *_, messages = rows[-1]
    answer = max(turn for turn, each in enumerate(messages) if each["role"] == "assistant")
    prompt = chat_format.prompt(messages[:answer])
    return rows[: -options.held_out], rows[-options.held_out :], prompt, chat_format.end


def held_out_loss(trainer, rows, size):
    """Of all their tokens, a batch at a time."""
    batches = [padded(rows[start : start + size]) for start in range(0, len(rows), size)]
    counts = [(batch["labels"] != IGNORED).sum() for batch in batches]
    return np.average([trainer.evaluate(batch) for batch in batches], weights=counts)


def train(trainer, training, held_out, done, options):
    world, (replica, _, replicas) = transpiler.world(), transpiler.layout(trainer)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress(*columns, disable=not world.is_primary))
        bar = progress.add_task("training", total=options.steps, completed=done)
        if world.is_primary:
            writer = SummaryWriter(str(options.output / "curves"), purge_step=done + 1)
            stack.enter_context(writer)
        for step in range(done + 1, options.steps + 1):
            # The rows depend on the step alone, so a resumed run sees what it would have seen.
            order = np.random.default_rng(step).permutation(len(training))
            rows = [training[each] for each in np.resize(order, options.rows * replicas)]
            trainer.step(padded(rows[replica::replicas]))
            report = transpiler.last_step(trainer)
            speed = sum(len(tokens) for tokens, *_ in rows) / report.seconds
            figures = {"loss": report.loss, "grad_norm": report.grad_norm, "tokens_a_second": speed}
            progress.update(
                bar, advance=1, description=f"loss {report.loss:.3f}, {speed:.0f} tokens/s"
            )
            stop = world.stop_requested()  # SIGTERM or SIGUSR1, on any rank
            is_due = step % options.save_every == 0 or step == options.steps
            if stop or is_due:
                transpiler.save_checkpoint(options.output / "checkpoint", trainer)
            if stop:
                sys.exit()
            if is_due:
                figures["held_out_loss"] = held_out_loss(trainer, held_out, options.rows)
            for name, figure in figures.items() if world.is_primary else ():
                writer.add_scalar(name, figure, step)


def main():
    options = parser().parse_args()
    say = print if transpiler.world().is_primary else lambda message: None
    try:
        folder = find_model(options.model)
        config, tokenizer = Config.read(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
        training, held_out, prompt, end = read_data(options, folder, tokenizer)
    except (OSError, ValueError) as error:
        parser().exit(2, f"error: {error}\n")

    with paddle.LazyGuard():  # no rank holds the whole model while it trains
        llama = Llama(config)
        model = WithAdapters(llama, options.lora) if options.lora else llama
    optimizer = paddle.optimizer.AdamW(
        options.rate or (5e-4 if options.lora else 5e-5),
        parameters=[each for each in model.parameters() if not each.stop_gradient],
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
    )
    trainer = transpiler.parallelize(
        model,
        optimizer,
        padded(sorted(training, key=lambda row: len(row[0]))[-options.rows :]),
        pipeline_degree=options.stages,
        tensor_degree=options.tensor_ranks,
        accumulate_steps=options.micro_batches,
        micro_batch_size=math.ceil(options.rows / options.micro_batches),
        **(BFLOAT16 if options.bfloat16 else {}),
    )
    # A resumed run loads the folder too, which tells save_weights of its config and tokenizer.
    transpiler.load_weights(trainer, folder, layer=llama, format="torch")
    done, _ = transpiler.load_checkpoint(options.output / "checkpoint", trainer, missing_ok=True)
    if done:
        say(f"resumed after step {done}")

    say(f"held-out loss before: {held_out_loss(trainer, held_out, options.rows):.5f}")
    train(trainer, training, held_out, done, options)
    say(f"held-out loss after: {held_out_loss(trainer, held_out, options.rows):.5f}")

    if options.lora:
        transpiler.save_weights(trainer, options.output / "adapter", trainable_only=True)
        with trainer.gathered():
            model.merge()
    transpiler.save_weights(trainer, options.output, layer=llama, format="torch")
    say(f"saved: AutoModelForCausalLM.from_pretrained({str(options.output)!r})")
    if options.sample > 0:
        with trainer.gathered():
            reply = llama.generate(prompt, options.sample, end)
        say(tokenizer.decode(prompt + reply))


if __name__ == "__main__":
    main()
