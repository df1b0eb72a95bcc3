"""Fine-tunes GPT-2 on a text file in a pipeline, with held-out perplexity and a sample.

pip install ".[gpt2]"  # in a clone: adds huggingface_hub, and tokenizers before 1.0
transpiler run -n 2 examples/finetune_gpt2.py -- --text my.txt
"""

import argparse
import itertools
import math
from pathlib import Path

import gpt2
import numpy as np
import paddle
from texts import count, read_rows
from tokenizers import Tokenizer

import transpiler
from transpiler import fleet


def parser():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--text", type=Path, help="a text file; without one, Python's language reference")
    add("--encoding", default="utf-8-sig", help="of the text file")
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a local folder")
    add("--steps", type=count, default=20, help="training steps")
    add("--rows", type=count, default=4, help="rows in a replica's batch")
    add("--length", type=count, default=64, help="tokens in a row")
    add("--micro-batches", type=count, default=4, help="in a step")
    add("--rate", type=float, default=1e-4, help="the learning rate")
    add("--cut", type=int, help="blocks on the first rank; without it, the planner cuts")
    add("--checkpoint", help="a folder to resume from, and to save to at the end or on SIGTERM")
    add("--held-out", type=count, default=16, help="rows at the text's end to evaluate on")
    add("--prompt", default="The interpreter", help="the start of the sample")
    add("--sample", type=count, default=30, help="tokens to write")
    return parser


def as_feed(rows):
    return {"tokens": rows[:, :-1], "following": rows[:, 1:, None]}


def training_feeds(rows, options, replica=0):
    generator = np.random.default_rng(replica)
    for _ in range(options.steps):
        yield as_feed(generator.choice(rows, options.rows, replace=False))


def new_optimizer(options):
    return paddle.optimizer.AdamW(options.rate, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))


def perplexity(evaluate, loss, rows, batch_rows):
    batches = np.array_split(rows, math.ceil(len(rows) / batch_rows))
    total = sum(len(batch) * float(evaluate(as_feed(batch), loss)) for batch in batches)
    return math.exp(total / len(rows))


def continue_text(evaluate, logits, tokens, options):
    """Draws from the 20 likeliest tokens. All ranks get the logits, and draw the same."""
    generator, tokens = np.random.default_rng(0), list(tokens)
    for _ in range(options.sample):
        recent = tokens[-options.length :]
        row = np.zeros((1, options.length), "int64")  # the causal mask hides the padding
        row[0, : len(recent)] = recent
        scores = evaluate({"tokens": row}, logits)[0, len(recent) - 1]
        best = np.argsort(scores)[-20:]
        tokens.append(int(best[np.argmax(scores[best] + generator.gumbel(size=len(best)))]))
    return tokens


def say(message):
    if fleet.is_first_worker():
        print(message, flush=True)


def main():
    options = parser().parse_args()
    paddle.enable_static()
    fleet.init(is_collective=True)
    try:
        folder = gpt2.find_model(options.model)
        config = gpt2.read_config(folder)
        if options.length > config["n_positions"]:
            raise ValueError(f"--length is above the model's {config['n_positions']} positions.")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        training, held_out = read_rows(options, tokenizer)
        prompt = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
        cuts = [] if options.cut is None else [options.cut]
        model, logits, loss = gpt2.language_model(config, options.length, cuts)
    except (OSError, LookupError, ValueError) as error:
        parser().exit(2, f"error: {error}\n")

    strategy = fleet.DistributedStrategy()
    strategy.pipeline = True
    strategy.pipeline_configs = {
        "accumulate_steps": options.micro_batches,
        "micro_batch_size": math.ceil(options.rows / options.micro_batches),
    }
    fleet.distributed_optimizer(new_optimizer(options), strategy, pipeline_degree=2).minimize(loss)

    program, executor = paddle.static.default_main_program(), paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    transpiler.set_state_dict(program, gpt2.read_weights(folder), layer=model)

    start = 0
    if options.checkpoint:
        start = transpiler.load_checkpoint(options.checkpoint, program, missing_ok=True).step

    def evaluate(feed, value):
        return executor.run(transpiler.for_test(program), feed=feed, fetch_list=[value])[0]

    say(f"held-out perplexity before: {perplexity(evaluate, loss, held_out, options.rows):.2f}")
    feeds = training_feeds(training, options, transpiler.layout(program).replica)
    for step, feed in enumerate(itertools.islice(feeds, start, None), start + 1):
        (value,) = executor.run(program, feed=feed, fetch_list=[loss])
        say(f"step {step:3}  loss {value:.6f}")
        stop = transpiler.world().stop_requested()  # SIGTERM or SIGUSR1, on any rank
        if options.checkpoint and (stop or step == options.steps):
            transpiler.save_checkpoint(options.checkpoint, program)
        if stop:
            say(f"stopped after step {step}")
            return
    say(f"held-out perplexity after: {perplexity(evaluate, loss, held_out, options.rows):.2f}")
    say(f"sample: {tokenizer.decode(continue_text(evaluate, logits, prompt, options))}")


if __name__ == "__main__":
    main()
