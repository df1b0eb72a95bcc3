"""Conversations as rows of tokens, of which only the assistant's are learnt."""

import json
from pydoc_data.topics import topics

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

IGNORED = -100  # the label that the loss leaves out
ROLES = ("system", "user", "assistant")


class ChatFormat:
    """A model's own way to write a conversation."""

    def __init__(self, folder, tokenizer):
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        own_file = folder / "chat_template.jinja"
        text = own_file.read_text("utf-8") if own_file.exists() else settings.get("chat_template")
        if not isinstance(text, str):
            raise ValueError(f"{folder} has no chat template. Give a chat model, or --text.")
        marks = {key: value for key, value in settings.items() if key.endswith("_token")}
        marks = {key: x["content"] if isinstance(x, dict) else x for key, x in marks.items()}
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = jinja.from_string(text, {**marks, "raise_exception": self._refuse})
        self.tokenizer, self.end = tokenizer, tokenizer.token_to_id(marks.get("eos_token") or "")

    @staticmethod
    def _refuse(message):
        raise TemplateError(message)

    def _text(self, messages, asks):
        return self.template.render(messages=messages, add_generation_prompt=asks)

    def prompt(self, messages):
        return self.tokenizer.encode(self._text(messages, True), add_special_tokens=False).ids

    def row(self, messages):
        """The tokens, and the same with all but the assistant's ignored."""
        encoded = self.tokenizer.encode(self._text(messages, False), add_special_tokens=False)
        tokens, ends = np.array(encoded.ids), np.array([end for _, end in encoded.offsets])
        labels = np.full_like(tokens, IGNORED)
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                start = len(self._text(messages[:turn], True))
                stop = len(self._text(messages[: turn + 1], False))
                labels = np.where((start < ends) & (ends <= stop), tokens, labels)
        return tokens, labels


def questions_on_python():
    """Topics repeat each other's paragraphs, which would put held-out answers into training."""
    answers = {}
    for text in topics.values():
        title, *paragraphs = text.split("\n\n")
        prose = (" ".join(each.split()) for each in paragraphs if each[:1].isupper())
        if answer := next((each for each in prose if each.endswith(".")), None):
            answers[answer] = f"Explain this in Python: {title.splitlines()[0]}"
    return {
        question: [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for answer, question in answers.items()
    }


def read_chats(path, encoding):
    """By where each is. A line is {"messages": [{"role": ..., "content": ...}, ...]}."""
    try:
        lines = path.read_text(encoding=encoding).split("\n")
    except UnicodeError as error:
        raise ValueError(f"{path}: {error}. Give its --encoding.") from None
    chats = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{path}:{number}"
        try:
            messages = chats[place] = json.loads(line)["messages"]
            is_chat = all(m["role"] in ROLES and isinstance(m["content"], str) for m in messages)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place} is not JSON ({error.msg}). Put a chat on each line."
            ) from None
        except (KeyError, TypeError):
            is_chat = False
        if not is_chat or not any(each["role"] == "assistant" for each in messages[1:]):
            raise ValueError(
                f'{place} must have "messages" with an answer of the assistant\'s. Each has a text '
                f'as its "content", and a "role" among {", ".join(ROLES)}.'
            )
    return chats


def chat_rows(chats, chat_format, length):
    """Each is cut to `length` tokens that the model reads. Those with no answer by then go."""
    rows = []
    for place, messages in chats.items():
        try:
            tokens, labels = chat_format.row(messages)
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses {place}: {error}") from None
        if (labels[1 : length + 1] != IGNORED).any():
            rows.append((tokens[:-1][:length], labels[1 : length + 1], messages))
    return rows


def padded(rows):
    """A batch as long as its longest row."""
    length = max(len(tokens) for tokens, *_ in rows)

    def column(index, filler):
        grown = (
            np.pad(row[index], (0, length - len(row[index])), constant_values=filler)
            for row in rows
        )
        return np.stack(list(grown)).astype("int64")

    return {"input_ids": column(0, 0), "labels": column(1, IGNORED)}
