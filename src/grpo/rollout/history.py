"""One episode's chats as token ids, in which the model's earlier replies keep their sampled ids.

Encoding a reply's text again could give other ids, and a template may reformat its tool calls.
All the text between the replies is the template's own.
"""

import json
from typing import Any

from grpo.records import Chat, Messages, Reply, TokenIds
from grpo.rollout.dialect import BREAK, Dialect
from grpo.rollout.form import thought_of
from grpo.rollout.template import as_text


class History:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        # By what a reply says, and then by the prompt that it answered.
        self._replies: dict[str, dict[str, Reply]] = {}
        self._seen: set[str] = set()

    def add(self, chat: Chat, reply: Reply) -> Messages:
        """The result is what the episode's transcript gains: the new messages, and the reply."""
        replies = [i for i, m in enumerate(chat.messages) if _key(m) in self._replies]
        new = chat.messages[replies[-1] + 1 :] if replies else chat.messages
        new = new if replies else [message for message in new if _key(message) not in self._seen]
        self._seen.update(map(_key, chat.messages))
        self._replies.setdefault(_key(reply.message), {})[self._dialect.render(chat)] = reply
        return [*new, reply.message]

    def context_ids(self, chat: Chat) -> TokenIds:
        dialect, text = self._dialect, self._dialect.render(chat)
        ids: TokenIds = ()
        done = 0  # the characters of `text` that `ids` stands for
        for place, message in enumerate(chat.messages):
            if place and (alike := self._replies.get(_key(message))):
                prompt = dialect.render(chat, place)
                reply = alike.get(prompt) or alike[min(alike)]
                start, stop = self._span(text, prompt, reply)
                if done <= start < stop:
                    ids += dialect.encode(text[done:start], not done) + self._ids_of(reply)
                    done = stop
        return ids + dialect.encode(text[done:], not done)

    def _span(self, text: str, prompt: str, reply: Reply) -> tuple[int, int]:
        """Where in `text` the reply to `prompt` stands. It is empty if the template rewrote it."""
        ends, earlier = (list(self._dialect.turn_end.finditer(t)) for t in (text, prompt))
        if len(ends) < len(earlier):
            return 0, 0
        # Between the same two end tokens as it was, even if the turns before have changed.
        start = ends[len(earlier) - 1].end() if earlier else 0
        header = prompt[earlier[-1].end() if earlier else 0 :]
        if len(ends) > len(earlier) and text.startswith(header, start):
            start, stop = start + len(header), ends[len(earlier)].start()
            if self._thought(reply) in text[start:stop].replace(BREAK, ""):  # many drop it
                return start, stop
        if text.startswith(prompt + reply.text):  # a template with no token between turns
            return len(prompt), len(prompt + reply.text)
        return 0, 0

    def _ids_of(self, reply: Reply) -> TokenIds:
        """Without the end token, which the template writes, or any stop string that was cut."""
        dialect, ids = self._dialect, reply.turn.text_ids
        while not reply.text.startswith(kept := dialect.decode(ids)):
            ids = ids[:-1]
        return ids + dialect.encode(reply.text[len(kept) :], False)

    def _thought(self, reply: Reply) -> str:
        form = self._dialect.form
        before, closed, _ = reply.text.partition(form.closing)
        unparsed = before.replace(form.opening, "") if closed else ""
        return (thought_of(reply.message) or unparsed).strip()


def _key(message: dict[str, Any]) -> str:
    """Equal for a message and the copy that a client sends back, which may lack some fields."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    spelled = [[call.get("name"), call.get("arguments")] for call in calls]
    said = as_text(message.get("content")).strip()
    return json.dumps([message["role"], said, spelled], sort_keys=True, default=str)
