"""Which messages of a long chat must be rendered again when more are appended.

A template is a program, and may number the turns or rewrite early ones. So a window is used only
if its source shows that a message's text depends on nothing but that message, its neighbours, the
chat's first messages, the parity of its index, and whether it follows the last user query.
"""

import re
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from grpo.records import Messages

HEAD = 4  # messages that every window keeps: a template may drop two before its loop
_MIN_SKIPPED = 8  # a window is rendered twice, so a shorter gap saves nothing

# All of these are in the spelling of `_code`. First, the searches for the last user query.
_QUERY = "not(content.startswith('<tool_response>')and content.endswith('</tool_response>'))"
_QWEN_QUERY = _QUERY.replace("content", "message.content")
_QWEN_SEARCH = (
    "{%set ns=namespace(multi_step_tool=true,last_query_index=messages|length-1)%}"
    "{%for message in messages[::-1]%}{%set index=(messages|length-1)-loop.index0%}"
    "{%if ns.multi_step_tool and message.role=='user'"
)
_FOUND = "%}{%set ns.multi_step_tool=false%}{%set ns.last_query_index=index%}{%endif%}"
_SEARCHES = [
    f"{_QWEN_SEARCH}and {_QWEN_QUERY}{_FOUND}{{%endfor%}}",
    f"{_QWEN_SEARCH}and message.content is string and {_QWEN_QUERY}{_FOUND}{{%endfor%}}",
    f"{_QWEN_SEARCH}%}}{{%set content=render_content(message.content,false)|trim%}}"
    f"{{%if {_QUERY}{_FOUND}{{%endif%}}{{%endfor%}}{{%if ns.multi_step_tool%}}",
]
# Then the other expressions that mean the same in a window.
_LOCAL = re.compile(
    r"messages\[0\]|set (loop_)?messages=messages%|if (not )?messages(\|length!=0)?%"
    r"|loop\.(first|last|previtem|nextitem)"
    r"|(if |or |and |\()loop\.index0(==0|%2==0|>ns\.last_query_index)(?=%}|\)| or| and)"
    r"|set (image|video)_count=namespace\(value=0\)"  # an episode's messages have neither
)
# Without these, Jinja's sandbox carries no state from one message to the next.
_NOT_LOCAL = re.compile(r"messages\b|\b(loop|ns|namespace|cycler|joiner|break|endset|endfilter)\b")


def allows_windows(source: str) -> bool:
    """Whether the template has one loop over the messages, and no use of them but those above."""
    try:
        code = _code(source)
    except TemplateSyntaxError:
        return False
    for search in _SEARCHES:
        code = code.replace(search, "")
    loops = re.findall(r"for \w+ in ((?:loop_)?messages)%}", code)
    if len(loops) != 1:
        return False
    code = re.sub(rf"for \w+ in {loops[0]}%}}|\b{loops[0]}\[loop\.index0[-+]1\]", " ", code)
    code = re.sub(r"set (loop_)?messages=messages\[1:\]%", " ", code, count=HEAD - 2)
    return not _NOT_LOCAL.search(_LOCAL.sub(" ", code))


def window(chat: Messages, added: int) -> Messages | None:
    """Without the middle messages whose text the last `added` cannot change, if there are any."""
    old = len(chat) - added
    continues = "assistant" in (chat[old - 1]["role"], chat[-1]["role"])
    if continues or not any(map(_is_query, chat[: min(HEAD, old)])):
        return None
    start = old - 2  # the first of these gets another neighbour, so it must not be the last
    if any(message["role"] == "user" for message in chat[old:]):  # all since the last may change
        start = min(start, next(i for i in reversed(range(old)) if _is_query(chat[i])))
    start -= (start - HEAD) % 2
    return chat[:HEAD] + chat[start:] if start - HEAD >= _MIN_SKIPPED else None


def _is_query(message: dict[str, Any]) -> bool:
    return message["role"] == "user" and "<tool_response>" not in str(message.get("content"))


def _code(source: str) -> str:
    """Without comments and needless spaces, and with `TEXT` for all but the strings above."""
    words = []
    for _, kind, text in Environment(trim_blocks=True, lstrip_blocks=True).lex(source):
        if kind == "string" and text[1:-1] in ("user", "<tool_response>", "</tool_response>"):
            words.append(f"'{text[1:-1]}'")
        elif kind in ("string", "data"):
            words.append("TEXT" if text else "")
        elif kind.endswith(("_begin", "_end")) and not kind.startswith("comment"):
            words.append(text.strip().strip("-+"))
        elif kind in ("name", "operator", "integer", "float"):
            words.append(text)
    return re.sub(r" *([^\w ]) *", r"\1", " ".join(words))
