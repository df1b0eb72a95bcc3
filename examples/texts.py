"""The text that the fine-tuning examples learn from."""

import argparse
from pydoc_data.topics import topics

import numpy as np


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def read_rows(options, tokenizer):
    """The training rows and the held-out rows. Each has one more token than the model reads."""
    if options.text is None:
        # Topics repeat each other's paragraphs, which would put held-out text into training.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    else:
        try:
            text = options.text.read_text(encoding=options.encoding)
        except UnicodeError as error:
            raise ValueError(f"{options.text}: {error}. Give its --encoding.") from None
        if "\0" in text:
            raise ValueError(f"{options.text} has NUL characters. Give its --encoding.")
    tokens, width = np.array(tokenizer.encode(text).ids, "int64"), options.length + 1
    needed = (options.held_out + options.rows) * width
    if len(tokens) < needed:
        raise ValueError(
            f"The text has {len(tokens)} tokens, and {needed} are needed. "
            "Give a longer one, or lower --held-out, --rows or --length."
        )
    rows = tokens[: len(tokens) // width * width].reshape(-1, width)
    return rows[: -options.held_out], rows[-options.held_out :]
