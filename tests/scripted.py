"""A tiny chat model that says what a test wants, through the real sampler and its cache."""

import json
import os
from pathlib import Path

import grpo
from grpo.inference import sampling
from tiny import chat_tokenizer, read_jsonl, tiny_model

TEMPLATE = (
    "{% if tools %}{% for t in tools %}[{{ t.function.name }}]{% endfor %}<|end|>\n{% endif %}"
    "{% for m in messages %}<|{{ 'assistant' if m.role == 'assistant' else 'user' }}|>"
    "{{ m.role[0] + ':' if m.role in ('tool', 'system') }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOKENIZER = chat_tokenizer(TEMPLATE)
TOKENIZER.add_tokens(['<tool_call>{"name":"', '","arguments":{"', "}}</tool_call>"])  # for speed
SETTINGS = {
    "model": "./chat",
    "data": [{"prompt": f"{n}?", "answer": n + 1} for n in range(20)],
    "out": "run",
    "steps": 1,
    "prompts_per_step": 2,
    "group_size": 3,
    "max_new_tokens": 160,
    "lr": 1e-3,
    "precision": "float32",
    "device": "cpu",
}


def save_chat_model(family="llama"):
    sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 2048}
    tiny_model(family, **sizes).save_pretrained("chat")
    TOKENIZER.save_pretrained("chat")


def call(name, /, **arguments):
    """Without the spaces that the template would write, so that encoding it again would show."""
    text = json.dumps({"name": name, "arguments": arguments}, separators=(",", ":"))
    return f"<tool_call>{text}</tool_call>"


def sampled_tokens(reply):
    return len(TOKENIZER.encode(reply, add_special_tokens=False)) + 1


def speak(monkeypatch, script, end="<|end|>"):
    """`script(context, rng)` gives each reply. Its log-probabilities stay the model's own.

    The result is a list, which gathers the contexts that were sampled from.
    """
    own, contexts = sampling._sample_alike, []

    def sample(logits, generations):
        if not generations[0].params.stop_token_ids:  # the self-test
            return own(logits, generations)
        for generation, logp in zip(generations, logits.log_softmax(-1), strict=True):
            if not generation.logp:
                contexts.append(context := generation.request.context_ids)
                seen = TOKENIZER.decode([token for token in context if token >= 0])
                reply = script(seen, generation.rng) + end
                generation.wanted = TOKENIZER.encode(reply, add_special_tokens=False)
            token = generation.wanted[len(generation.logp)]
            generation.append(token, logp[token].item())

    monkeypatch.setattr(sampling, "_sample_alike", sample)
    return contexts


def in_turn(*replies):
    """A script that gives these replies one after the other, and then the last for ever."""

    def script(context, rng):
        reply = replies[min(context.count("<|assistant|>"), len(replies)) - 1]
        return reply(context, rng) if callable(reply) else reply

    return script


def digit(context, rng):
    return str(rng.integers(10))


def last_digit(completions):
    return [float(messages[-1]["content"][-1:] in "01234") for messages in completions]


def train(**settings):
    """The run's training samples."""
    return samples(grpo.train(**SETTINGS | settings).folder)


def samples(run="run"):
    return read_jsonl(Path(run, "samples.jsonl"))


def warnings(run="run"):
    path = Path(run, "warnings.jsonl")
    return " ".join(line["message"] for line in read_jsonl(path)) if path.exists() else ""


def results(sample):
    return [message["content"] for message in sample["messages"] if message["role"] == "tool"]


def note(text):
    """From any process."""
    with open("notes.txt", "a") as file:
        print(text, file=file)


def notes():
    return Path("notes.txt").read_text().splitlines()


def is_first(name):
    """Whether no process has asked this before."""
    try:
        os.mkdir(name)
    except FileExistsError:
        return False
    return True
