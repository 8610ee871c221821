"""Demonstrations as episodes, with the tokens that the model would have had to sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo.chat.history import History
from grpo.chat.options import row_options
from grpo.chat.reasoning_parser import ReasoningParser, thought_of
from grpo.chat.renderer import Renderer
from grpo.chat.template import as_text, is_begun
from grpo.chat.tool_formats import tool_calls_of
from grpo.chat.tool_parser import BREAK, ToolParser
from grpo.errors import UserError, describe
from grpo.models.families import context_limit
from grpo.models.policy import PolicyModel
from grpo.records import Chat, Episode, Group, Messages, Prompt, Reply, TokenIds, Turn

_LEFT_OUT = "the chat template leaves out its thought or its call. Put it in content"


def demonstrated(
    prompts: Sequence[Prompt],
    cells: Mapping[int, str | Messages],
    renderer: Renderer,
    policy: PolicyModel,
    temperature: float = 1.0,
) -> list[Group]:
    """A group of one episode for each cell. Only the assistant's messages count as sampled."""
    if not cells:
        return []
    parser, limit = ToolParser(renderer, policy.end_ids), context_limit(policy.text_config)
    groups = []
    for index, cell in cells.items():
        prompt = prompts[index]
        is_bare = renderer.is_bare(prompt.row)
        in_template = not is_bare or renderer.end_of_turn_ids([prompt])
        closing = [*(parser.encode(renderer.reasoning.endings, False) if in_template else ())]
        closing += [renderer.tokenizer.eos_token_id, *policy.end_ids]
        end = next((token for token in closing if token in policy.end_ids), None)
        try:
            if is_bare and not isinstance(cell, str) and len(cell) > 1:
                raise UserError("a bare prompt takes one reply. Use the chat template, with --chat")
            turns = _turns(prompt, cell, parser, policy.end_ids, end, is_bare)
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
        turns = [replace(turn, temperature=temperature) for turn in turns]
        groups.append(Group(prompt.row, [Episode(tuple(turns), rewards={"shown": 1.0})]))
    return groups


def _turns(
    prompt: Prompt,
    cell: str | Messages,
    parser: ToolParser,
    end_ids: TokenIds,
    end: int | None,
    is_bare: bool,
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
    messages, history, turns = list(opening), History(parser), []
    for message in shown:
        if calls := tool_calls_of(message):
            message = message | {"tool_calls": calls}
        if message["role"] == "assistant":
            chat = Chat(list(messages), tools, prompt.options)
            if messages == opening:
                context, begun = prompt.ids, prompt.begun
            else:
                context = history.context_ids(chat)
                begun = parser.reasoning.begun_in(parser.render(chat), chat.options)
            whole = _as_written(message, chat, parser, begun, is_bare and messages == opening)
            ids = parser.encode(text := _rest(whole, begun, parser.reasoning), False)
            if end is not None and not set(ids[-1:]) & set(end_ids):
                ids += (end,)
            turns.append(Turn(context, ids, (0.0,) * len(ids), "end_token"))
            if messages == opening and is_begun(opening):  # the two are one message in later turns
                start = as_text(messages.pop()["content"])
                said = as_text(message.get("content")).removeprefix(start)
                message = message | {"content": start + said}
            elif len(shown) > 1:
                history.add(chat, Reply(message, turns[-1], parser.turn_end.split(text)[0]))
        messages.append(message)
    if not turns:
        raise UserError("it has no reply after the prompt")
    return turns


def _as_written(
    message: dict[str, Any], chat: Chat, parser: ToolParser, begun: str, is_bare: bool
) -> str:
    """Text is learned as it is. Tool calls and thoughts take the form that the template gives."""
    reasoning = parser.reasoning
    content, thought = as_text(message.get("content")), thought_of(message)
    calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
    if not (calls or thought):
        if is_bare or reasoning.closing in content:
            return content
        before = "" if begun or is_begun(chat.messages) else reasoning.before
        after = "" if parser.turn_end.match(reasoning.after) else reasoning.after
        return before + content.removeprefix(before).removesuffix(after) + after
    if calls and not chat.tools:
        raise UserError("it calls a tool, but the model is shown none. Add --tool")
    if thought and not (reasoning.field or reasoning.has_marks or reasoning.leaves_open(begun)):
        raise UserError(_LEFT_OUT)
    if not calls and (is_bare or not reasoning.shows_thoughts):
        start = begun if begun.strip() == reasoning.opening else f"{reasoning.opening}\n"
        return start + thought.strip() + reasoning.end_of_thought(start) + content
    if thought and not reasoning.field and not reasoning.leaves_open(begun):
        raise UserError(_LEFT_OUT)
    # A result after the call makes the template close the turn.
    results = [{"role": "tool", "name": name, "content": "?"} for name in calls]
    asked = replace(chat, messages=chat.messages[: -1 if is_begun(chat.messages) else None])
    head = parser.render(asked)
    head = head.removesuffix(reasoning.begun_in(head, chat.options))
    whole = parser.render(replace(chat, messages=[*asked.messages, message, *results]), closed=True)
    if not whole.startswith(head):
        raise UserError(
            "the chat template does not write it as a reply to the messages before it. Give the "
            "reply as plain content, as the model should write it"
        )
    said = whole.find(content.strip(), len(head)) if not calls else -1
    closed = parser.turn_end.search(whole, max(said, len(head)))
    text = whole[len(head) : closed.end() if closed else None]
    if not all(part.strip() in text.replace(BREAK, "") for part in (thought, *calls)):
        raise UserError(_LEFT_OUT)
    return text


def _rest(reply: str, begun: str, reasoning: ReasoningParser) -> str:
    """What is left for the model to write. The reply may repeat what the prompt began, or not."""
    if reply.startswith(begun) and reply != begun and not reasoning.leaves_open(begun):
        return reply.removeprefix(begun)
    thought, closed, answer = reply.partition(reasoning.closing)
    if reasoning.leaves_open(begun):
        if not (closed or reasoning.is_thinking(reply)):  # no answer may be in the thought
            return reasoning.end_of_thought(begun) + reply
        if reply.startswith(begun):
            return reply.removeprefix(begun)
        if not reasoning.is_thinking(thought):
            return reply
        words = begun.rpartition(reasoning.opening)[2].lstrip()
        return reply.partition(reasoning.opening)[2].lstrip().removeprefix(words)
    earlier, was_closed, words = begun.rpartition(reasoning.closing)
    if was_closed and closed:
        if thought.replace(reasoning.opening, "").strip() not in earlier:
            raise UserError(
                "it has a thought, and the prompt has already closed the model's. Remove the "
                "thought, or turn thinking on in chat_template_kwargs"
            )
        reply = answer.lstrip()
    return reply.removeprefix(words.lstrip()) or reply
