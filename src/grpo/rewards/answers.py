"""Where the answer is in a completion. Every built-in reward looks for it here."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from grpo.records import Messages

Completions = Sequence[str | Messages]
Begun = Sequence[str] | None  # for each completion, the start of the reply that the prompt wrote
Spellings = list[tuple[str, str | Callable[[re.Match[str]], str]]]  # (pattern, replacement)

MAX_LENGTH = 1000  # characters of one number or formula
WORDS = (  # words in LaTeX
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox|ce|si) *\{((?:[^{}]|\{[^{}]*\})*)\}"
)

_THOUGHT_WORDS = "think|thinking|thought|reasoning|seed:think"
_OPENS = re.compile(
    rf"<(?:{_THOUGHT_WORDS})>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>"
    r"|<\|channel>thought|<\|channel\|>analysis"
)
_CLOSES = re.compile(
    rf"</(?:{_THOUGHT_WORDS})>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>"
    r"|<channel\|>|<\|channel\|>final<\|message\|>"
)
# Of the prompt's words, only what leads into the answer counts. Its numbers are not the model's.
_LEAD_IN = re.compile(
    r"(?:<answer>(?!.*</answer>).*|\\boxed *\{[^{}]*|(?:####|\banswer(?: is|:))[\s:*$(\\-]*)\Z",
    re.DOTALL | re.IGNORECASE,
)

_TAG = re.compile(r"(?:<(?:final_)?answer>|<\|begin_of_box\|>)(?! tags?\b)", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:final_)?answer>|<\|end_of_box\|>", re.IGNORECASE)
_TAGS_NAMED = re.compile(r"`?<answer>[\s.`]*(?:and `?</answer>`?|</answer>`? tags)", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox) *\{")
_BRACE = re.compile(r"\\.|[{}]")  # an escaped brace is only skipped
_BETWEEN_LISTED = re.compile(r"(?:[ $]|\\[()])*(?:,? and |,? or |,)(?:[ $]|\\[()])*")

_BOLD = re.compile(r"(?<![\w)*])\*{2,3}([^\s*](?:[^*\n]|\*(?!\*)){0,200}?)(?<!\s)\*{2,3}")
_WITHOUT_MARKDOWN: Spellings = [
    (_BOLD.pattern, r"\1"),
    (r"(?<![\w)*])\*([^\s*][^*\n]*)(?<!\s)\*(?![\w(])", r"\1"),
    (r"(?<![\w}])__(?![a-z]+__)([^\s_][^_\n]*)__(?!\w)", r"\1"),  # but __init__ is a name
    (r"```(?:[a-z]*\n)?([^`]*)```", r"\1"),
    (r"`([^`\n]+)`", r"\1"),
]
# A heading or a list counts its steps with numbers that answer nothing.
_STEP_TITLE = re.compile(
    r"(?m)^[#* ]*+(?i:step|part) \d++[.:)]?(?=[\s*]++\S)"
    r"|^ *#++ *(?:\d\d?[:)]|\d(?:\.\d)*(?:\.| [-\u2013\u2014])(?= +[^\W\d].*\n\s*\S)) "
)
_ITEM_NUMBER = re.compile(r"(?m)^[#* ]*+(\d+)[.)] |^ *#++ *(\d[\d.]*) (?=[A-Z][a-z]{2}.*\n\s*\S)")

_HASHES = re.compile(r"####+[\s:]*")
_ANSWER_IS = re.compile(
    r"(?i)(?<!find the )(?<!get the )\banswer(?: is\b|\**:| =)[\s:]*(?:(?<=\n)- )?"
)
_ANSWER_TITLE = re.compile(r"(?im)^[# ]*+(?:final )?answer *\n\s*")
_LINE = re.compile(r"(?s:\$\$.+?\$\$|\\\[.+?\\\])?.*")  # a displayed formula may span lines
HEDGE = "about|approximately|exactly|therefore"  # these may stand between a mark and its value
WORD = re.compile(rf"(?!{HEDGE})[^\W\d]{{2}}")
_WORKING = re.compile(
    r"(?i)=|\b(?:so|then|thus|hence|therefore|but|or)\b"
    r"|\b(?:is|are|has|have|(?:make|give|equal|cost|hold)s?) \$?\d"
)
_NEXT_STEP = re.compile(r"(?i)(?:so|then|thus|hence|therefore)\b|[^a-z\n]*=")
# A value that does not merely qualify an earlier one, as the second in "42 apples in 3 bags" does.
_LATER_VALUE = re.compile(
    rf"(?i)\b(?!(?:{HEDGE}|and|out|(?<=out )of)\b"
    r"|(?:in|on|at|for|per|after|over|from|with|within|during|every) \d)"
    r"(?:[a-z]{2,}|i\.e\.)[,:]? (?:-?[$\d]|\\[(\[])"
)
_RETRACTED = re.compile(
    r"(?i)[.!\n]\s*(?:no,? wait|(?:wait|actually),? (?:no\b|it is|it's|the answer is not)|or maybe)"
    r"[,.:!]*"
)
_DENIED = re.compile(r"(?i)(?:(?:n't|\b(?:not|neither|nor|never|or|unlike|than)) (?:an? )?|-)\Z")
_SENTENCE_END = re.compile(r"[.!](?= +[A-Z]|\Z)|\n")
_WRAPPED = re.compile(
    rf"\$\$(.+)\$\$|\$(.+)\$|\\\((.+)\\\)|\\\[(.+)\\\]|\*\*(.+)\*\*|{WORDS}", re.DOTALL
)
_QUOTED = re.compile(r'"(.+)"|\u201c(.+)\u201d|\((\w)\)')


class Candidate(NamedTuple):
    """A box holds the answer. A declaration starts with it. Prose ends with it, if it has one."""

    kind: Literal["box", "declared", "prose"]
    text: str
    after: str = ""  # what follows a box


def written(completions: Completions, begun: Begun) -> list[tuple[str, str]]:
    """For each reply, (what the prompt wrote of it, what the model wrote), thoughts included."""
    return list(map(_written, completions, begun or [""] * len(completions)))


def replies_of(completions: Completions, begun: Begun) -> list[str]:
    """What each completion says once it has finished thinking, which it may never do."""
    return [_reply(start, text) for start, text in written(completions, begun)]


def after_thoughts(text: str) -> str:
    """What follows the last thought. A text that ends inside a thought says nothing."""
    reply = _CLOSES.split(text)[-1]
    return "" if _OPENS.search(reply) else reply.strip()


def has_thought_tag(text: str) -> bool:
    return bool(_OPENS.search(text) or _CLOSES.search(text))


def tagged(reply: str) -> str | None:
    """What the last answer tags hold that are not blank. A stop string may have removed the end."""
    parts = _TAG.split(_TAGS_NAMED.sub("", reply))[1:]
    contents = [_END_TAG.split(part)[0].strip() for part in parts]
    return next(filter(None, reversed(contents)), "") if contents else None


def boxes(text: str) -> list[tuple[str, int, int]]:
    r"""The content of each `\boxed{}` that is closed and not blank, its start and its end."""
    found = []
    for box in _BOX.finditer(text):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), box.end() + MAX_LENGTH + 1):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                found.append((text[box.end() : brace.start()].strip(), box.start(), brace.end()))
                break
    return [box for box in found if box[0]]


def candidates(reply: str) -> list[Candidate]:
    """Where a reply may give its answer, the most explicit first.

    A reward takes the first that holds its kind of answer, since "the answer is below" holds none.
    """
    in_tags = tagged(reply)
    markdown = reply if in_tags is None else in_tags
    text = _without_steps(respell(markdown, _WITHOUT_MARKDOWN))
    if box := _last_box(text):
        return [box]
    final = _RETRACTED.split(text)[-1].strip()
    hashed = _lines_after(_HASHES, final)
    bold = _in_bold(_RETRACTED.split(markdown)[-1])
    # Under a title or between tags there may be the answer, or all the working.
    headed = _lines_after(_ANSWER_TITLE if in_tags is None else re.compile(r"\A"), final)
    lines = [
        *(line for line, rest in hashed if not _is_title(line, rest)),
        *(line for line, _ in _lines_after(_ANSWER_IS, final)),
        *(line for line in bold if not WORD.match(line)),
        *(line for line, rest in headed if _stands_alone(line, rest)),
    ]
    # Words after #### or in bold may be no more than a title, so they come last.
    titles = [*(line for line, _ in hashed), *bold, *(line for line, _ in headed)]
    return [
        *(Candidate("declared", line) for line in lines),
        Candidate("prose", text),
        *(Candidate("declared", title) for title in titles if WORD.match(title)),
    ]


def wordings(reply: str) -> set[str]:
    """The reply's answer as text, with and without each layer of marks around it."""
    found = candidates(reply)
    best = next((each for each in found if each.kind != "prose"), found[0])
    in_tags = tagged(reply)
    first_line, _, others = (in_tags or "").partition("\n")
    texts = [] if others and best.text == first_line.strip() else [best.text]  # one of a list
    if texts and best.kind == "declared" and best.text != in_tags:  # in a sentence
        texts += [best.text.removesuffix("."), _SENTENCE_END.split(best.text)[0]]
        texts += [_inside(quoted) for text in texts if (quoted := _QUOTED.fullmatch(text))]
    for text in texts:
        texts += [_inside(wrapped)] if (wrapped := _WRAPPED.fullmatch(text)) else []
    return {reply, in_tags or "", *texts} - {""}


def unwrapped(text: str) -> str:
    """Without the marks that LaTeX or Markdown put around a whole text, and its full stop."""
    while wrapped := _WRAPPED.fullmatch(text := text.strip().removesuffix(".")):
        text = _inside(wrapped)
    return text


def respell(text: str, spellings: Spellings) -> str:
    for pattern, plain in spellings:
        text = re.sub(pattern, plain, text)
    return text


def _inside(match: re.Match[str]) -> str:
    return next(filter(None, match.groups()), "").strip()


def _last_box(text: str) -> Candidate | None:
    """Boxes side by side are one list. A last box that is left open holds nothing yet."""
    found = boxes(text)
    end = found[-1][2] if found else 0
    if re.search(_BOX.pattern + r"(?!\s*\})", text[end:]):
        return Candidate("box", "")
    if not found:
        return None
    content, start, _ = found.pop()
    listed = [content]
    while found and _BETWEEN_LISTED.fullmatch(text, found[-1][2], start):
        content, start, _ = found.pop()
        listed.insert(0, content)
    return Candidate("box", ", ".join(dict.fromkeys(listed)), text[end:])


def _without_steps(text: str) -> str:
    is_list = any(_inside(item) in ("1", "1.1") for item in _ITEM_NUMBER.finditer(text))
    text = _STEP_TITLE.sub("Step ", text)
    return (_ITEM_NUMBER.sub("Step ", text) if is_list else text).strip()


def _lines_after(mark: re.Pattern[str], text: str) -> list[tuple[str, str]]:
    """From the last mark to the first: the line that follows it, and the start of the rest."""
    found = []
    for each in reversed(list(mark.finditer(text))[-20:]):
        if (line := _LINE.match(text, each.end())) and line[0]:
            rest = text[line.end() :].strip()[:MAX_LENGTH]
            if not ("=" in line[0] and _NEXT_STEP.match(rest)):
                found.append((line[0].strip(), rest))
    return found


def _is_title(line: str, rest: str) -> bool:
    return bool((rest and WORD.match(line)) or _ANSWER_IS.search(line))


def _stands_alone(line: str, rest: str) -> bool:
    """Whether a line is one value, with no more than a remark below it."""
    is_remark = " " not in line and re.match(r"\(?[^\W\d]", rest) and not _WORKING.search(rest)
    goes_on = _WORKING.search(line) or _LATER_VALUE.search(re.sub(r" \([a-z][^()]*\)", "", line))
    return bool(is_remark or not rest) and not goes_on


def _in_bold(text: str) -> list[str]:
    """What a conclusion sets in bold, if anything, as in "She has **42** apples after 3 days"."""
    if not (found := list(_BOLD.finditer(text))):
        return []
    bold = found[-1]
    sentence, *later = _SENTENCE_END.split(text[bold.end() :])
    goes_on = _WORKING.search(sentence) or re.search(r"[,;:]|^ ?[-+*/^\u00d7]", sentence)
    is_denied = _DENIED.search(text[: bold.start()][-20:])
    is_sentence = re.search(r"[a-z]{2} \$?\d|[:.)]\Z", bold[1])
    if goes_on or is_denied or is_sentence or re.search(r"[\d$\\]", "".join(later)):
        return []
    return [bold[1] if WORD.match(bold[1]) else bold[1] + sentence]


def _written(completion: str | Messages, start: str) -> tuple[str, str]:
    if isinstance(completion, str):
        return start or "", completion
    message = completion[-1]
    text = message.get("content") or ""  # a message that only thinks or calls a tool has none
    if thought := message.get("reasoning_content") or message.get("thinking"):
        return "", f"<think>{thought}</think>{text}"  # a tokenizer has parsed it out
    return start or "", text


def _reply(start: str, text: str) -> str:
    reply = after_thoughts(start + text)
    if not reply or _CLOSES.search(text):
        return reply
    lead_in = _LEAD_IN.search(_CLOSES.split(start)[-1])
    return ((lead_in[0] if lead_in and text.strip() else "") + text).strip()
