"""Demonstrations as episodes, with the tokens that the model would have had to sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo.errors import UserError, describe
from grpo.model.families import context_limit
from grpo.model.policy import Policy
from grpo.records import Chat, Episode, Group, Messages, Prompt, Reply, TokenIds, Turn
from grpo.rollout.calls import tool_call
from grpo.rollout.chat import Codec
from grpo.rollout.dialect import BREAK, Dialect
from grpo.rollout.history import History
from grpo.rollout.options import row_options
from grpo.rollout.template import as_text


def demonstrated(
    prompts: Sequence[Prompt], cells: Mapping[int, str | Messages], codec: Codec, policy: Policy
) -> list[Group]:
    """A group of one episode for each cell. Only the assistant's messages count as sampled."""
    if not cells:
        return []
    dialect, limit = Dialect(codec, policy.end_ids), context_limit(policy.text_config)
    groups = []
    for place, cell in cells.items():
        prompt = prompts[place]
        closing = codec.end_of_turn_ids([prompt]) or {codec.tokenizer.eos_token_id}
        end = min(closing & set(policy.end_ids) or policy.end_ids, default=None)
        try:
            if codec.is_bare(prompt.row) and not isinstance(cell, str) and len(cell) > 1:
                raise UserError("a bare prompt takes one reply. Use the chat template, with --chat")
            turns = _turns(prompt, cell, dialect, policy.end_ids, end)
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error) if isinstance(error, UserError) else describe(error)
            raise UserError(
                f"{prompt.row.source}: its demonstration cannot be used: {cause.rstrip('.')}."
            ) from None
        if limit and (length := max(len(turn.input_ids) + 1 for turn in turns)) > limit:
            raise UserError(
                f"{prompt.row.source}: with its demonstration it has {length} tokens, and the "
                f"model's context has {limit}. Shorten it, or empty that cell."
            )
        groups.append(Group(prompt.row, [Episode(tuple(turns), rewards={"shown": 1.0})]))
    return groups


def _turns(
    prompt: Prompt, cell: str | Messages, dialect: Dialect, end_ids: TokenIds, end: int | None
) -> list[Turn]:
    """Messages that open with the assistant's follow the prompt. Others are the whole chat."""
    own = prompt.row.prompt
    opening = [{"role": "user", "content": own}] if isinstance(own, str) else own
    shown = [{"role": "assistant", "content": cell}] if isinstance(cell, str) else cell
    if shown[: len(opening)] == opening:  # replies inside the prompt are not there to be learned
        shown = shown[len(opening) :]
    elif shown[0]["role"] != "assistant":
        opening = []
    if prompt.row.images and (len(shown) > 1 or not opening):
        raise UserError("a prompt with images takes one reply. Give only that")
    tools = prompt.options.get("tools") or row_options(prompt.row).get("tools") or []
    messages, history, turns = list(opening), History(dialect), []
    for message in map(_with_parsed_calls, shown):
        if message["role"] == "assistant":
            chat = Chat(list(messages), tools, prompt.options)
            ids = dialect.encode(text := _as_written(message, chat, dialect), False)
            if end is not None and not set(ids[-1:]) & set(end_ids):
                ids += (end,)
            context = prompt.ids if messages == opening else history.context_ids(chat)
            turns.append(Turn(context, ids, (0.0,) * len(ids), "end_token"))
            if len(shown) > 1:
                history.add(chat, Reply(message, turns[-1], dialect.turn_end.split(text)[0]))
        messages.append(message)
    if not turns:
        raise UserError("it has no reply after the prompt")
    return turns


def _with_parsed_calls(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form has the arguments as a JSON string."""
    listed = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [tool_call(call.get("name"), call.get("arguments")) for call in listed]
    return message | {"tool_calls": calls} if calls else message


def _as_written(message: dict[str, Any], chat: Chat, dialect: Dialect) -> str:
    """Text is learned as it is. Tool calls and thoughts take the form that the template gives."""
    if not {"tool_calls", "reasoning_content", "thinking"} & {k for k in message if message[k]}:
        return as_text(message.get("content"))
    if "tool_calls" in message and not chat.tools:
        raise UserError("it calls a tool, but the model is shown none. Add --tool")
    # A result after the call makes the template close the turn.
    calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
    results = [{"role": "tool", "name": name, "content": "?"} for name in calls]
    before = dialect.render(chat)
    whole = dialect.render(replace(chat, messages=[*chat.messages, message, *results]))
    if not whole.startswith(before):
        raise UserError(
            "the chat template does not write it as a reply to the messages before it. Give the "
            "reply as plain content, as the model should write it"
        )
    closed = dialect.turn_end.search(whole, len(before))
    text = whole[len(before) : closed.end() if closed else None]
    thought = message.get("reasoning_content") or message.get("thinking") or ""
    if not all(part.strip() in text.replace(BREAK, "") for part in (thought, *calls)):
        raise UserError("the chat template leaves out its thought or its call. Put it in content")
    return text
