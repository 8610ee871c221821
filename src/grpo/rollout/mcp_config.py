"""Read the file of MCP servers, as Claude Desktop, Claude Code, Cursor and VS Code write it."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from grpo.errors import UserError

MAX_BYTES = 2**22
MIN_SECRET = 8  # characters. A shorter value would be found in ordinary text.

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("command", "cwd", "envFile", "url", "type"), str),
    **dict.fromkeys(("args", "disabledTools"), list),
    **dict.fromkeys(("env", "headers"), dict),
    **dict.fromkeys(("disabled", "shared"), bool),
}
_ALIASES = {"serverUrl": "url", "httpUrl": "url", "transport": "type", "transportType": "type"}
# Labels, and lists of calls that need no approval, which here none does.
_NO_EFFECT = ("name", "description", "version", "gallery", "autoApprove", "alwaysAllow", "trust")
_INSTEAD = {
    "timeout": "Remove it, and pass --tool-timeout.",
    **dict.fromkeys(("auth", "oauth"), "Remove it, and put a token in its headers."),
}
_TRANSPORTS = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_HEADER = re.compile(r"(?:^|=)([\w-]+): *(.+)")  # in an argument, as for mcp-remote
_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|cookie|credential", re.IGNORECASE)


@dataclass(frozen=True, repr=False)  # which would print its secrets
class McpServer:
    name: str
    transport: str  # stdio, http or sse
    command: str = ""
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    disabled_tools: list[str] = field(default_factory=list)
    shared: bool = False  # the user says that episodes cannot affect each other through it
    variables: dict[str, str] = field(default_factory=dict)  # those that its settings name

    def without_settings(self, text: str) -> str:
        """For an error, which the run folder keeps. Any value could be a secret."""
        values = [*self.env.values(), *self.variables.values()]
        return _hidden(self.without_secrets(text), [*values, self.url])

    def without_secrets(self, text: str) -> str:
        """For a tool's result, in which a setting such as a folder's name has to stay."""
        query = parse_qsl(urlsplit(self.url).query)
        flags = [*zip(self.args, self.args[1:], strict=False)]
        flags = [pair for pair in flags if pair[0].startswith("-") and "=" not in pair[0]]
        flags += [(name, value) for name, _, value in (x.partition("=") for x in self.args)]
        flags += [header for word in self.args for header in _HEADER.findall(word)]
        named = [*self.env.items(), *self.variables.items(), *query, *flags]
        secrets = [value for name, value in named if _SECRET_NAME.search(name)]
        secrets += self.headers.values()
        secrets += [value.rpartition(" ")[2] for value in secrets]  # also without "Bearer"
        for value in (self.url, *self.env.values(), *self.args):
            secrets += re.findall(r"://[^/@\s:]*:([^/@\s]+)@", value)
        return _hidden(text, secrets)


def read_servers(name: str) -> list[McpServer]:
    path = Path(name)
    content = _read_json(path)
    content = content.get("mcp", content) if isinstance(content, dict) else {}  # VS Code's settings
    tables = [content.get(key) for key in ("mcpServers", "servers") if isinstance(content, dict)]
    pairs = [pair for table in tables if isinstance(table, dict) for pair in table.items()]
    if len(entries := dict(pairs)) < len(pairs):
        raise UserError(f'{path} has a server in both "mcpServers" and "servers". Remove one.')
    is_in_project = path.parent.name in (".vscode", ".cursor")
    folder = path.parent.parent if is_in_project else path.parent
    servers = [
        _server(key, entry, folder, f"{path}: the server {key!r}")
        for key, entry in entries.items()
        if not (isinstance(entry, dict) and entry.get("disabled") is True)
    ]
    if not servers:
        raise UserError(
            f"{path} has no server that is enabled. It should look like "
            '{"mcpServers": {"NAME": {"command": "python", "args": ["server.py"]}}}.'
        )
    return servers


def _read_json(path: Path) -> Any:
    """Editors allow comments and trailing commas."""
    text = _read_text(path)
    for extra in (r"//[^\n]*|/\*.*?\*/", r",(?=\s*[}\]])"):
        text = re.sub(f"(?s){_STRING}|{extra}", lambda x: x[1] or re.sub(".", " ", x[0]), text)
    try:
        return json.loads(text, object_pairs_hook=_distinct)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it.") from None


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return table


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 4 MiB. Check --mcp.")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --mcp.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it in UTF-8.") from None


def _server(name: str, entry: Any, folder: Path, where: str) -> McpServer:
    if not isinstance(entry, dict):
        raise UserError(f"{where} must be an object with a command or a url.")
    entry = {_ALIASES.get(k, k): x for k, x in entry.items() if k not in _NO_EFFECT}
    entry = {k: x for k, x in entry.items() if x not in (None, "", [], {})}
    for key, value in entry.items():
        if key not in _TYPES:
            fix = _INSTEAD.get(key, f"Remove it. The keys are {', '.join(_TYPES)}.")
            raise UserError(f"{where} has {key!r}, which cannot be honoured. {fix}")
        if not isinstance(value, _TYPES[key]):
            kinds = {str: "text", list: "a list", dict: "an object", bool: "true or false"}
            raise UserError(f"{where}: {key!r} must be {kinds[_TYPES[key]]}.")
    named = re.findall(r"\$\{(?:env:)?(\w+)", json.dumps(entry))
    entry = {k: x if isinstance(x, bool) else _expanded(x, folder, where) for k, x in entry.items()}
    common = {
        "disabled_tools": entry.get("disabledTools", []),
        "shared": entry.get("shared", False),
        "variables": {key: os.environ[key] for key in named if key in os.environ},
    }
    url, command = entry.get("url", ""), entry.get("command", "")
    if bool(url) == bool(command):
        raise UserError(f"{where} needs either a command or a url.")
    usual = "stdio" if command else "sse" if re.search(r"/sse/?(\?|$)", url) else "http"
    transport = _TRANSPORTS.get(re.sub("[-_]", "", entry.get("type", usual)).lower())
    if transport is None or (transport == "stdio") != bool(command):
        raise UserError(f"{where}: its type must be stdio for a command, or http or sse for a url.")
    if unused := entry.keys() & ({"headers"} if command else {"args", "env", "envFile", "cwd"}):
        kind = "command" if command else "url"
        raise UserError(f"{where} has {min(unused)!r}, which a {kind} cannot use. Remove it.")
    if url:
        if not re.match(r"https?://(\[[\w:.]+\]|[^/\[\]]+)(:\d+)?([/?]|$)", url):
            raise UserError(f"{where}: its url must be an address of http:// or https://.")
        return McpServer(name, transport, url=url, headers=entry.get("headers", {}), **common)
    args, env = entry.get("args", []), entry.get("env", {})
    if "envFile" in entry:
        env = _read_env(folder / os.path.expanduser(entry["envFile"])) | env
    cwd = folder / os.path.expanduser(entry.get("cwd", ""))
    paths = [word for word in args if "." in word.strip("./")] + [command] * ("/" in command)
    if "cwd" not in entry and any(os.path.exists(x) and not os.path.exists(cwd / x) for x in paths):
        cwd = Path.cwd()  # its paths were written from there
    command = os.path.expanduser(command)
    return McpServer(name, transport, command, args, env, str(cwd), **common)


def _expanded(value: Any, folder: Path, where: str) -> Any:
    """As text, with the value of each ${...}."""
    if isinstance(value, list):
        return [_expanded(_as_text(each), folder, where) for each in value]
    if isinstance(value, dict):
        given = {key: each for key, each in value.items() if each is not None}
        return {key: _expanded(_as_text(each), folder, where) for key, each in given.items()}
    known = {"workspaceFolder": str(folder), "workspaceFolderBasename": folder.name}
    known |= {"userHome": os.path.expanduser("~"), "pathSeparator": os.sep, "/": os.sep}

    def replacement(found: re.Match[str]) -> str:
        name, has_default, default = found[1].removeprefix("env:").partition(":-")
        if name.startswith("input:"):
            raise UserError(
                f"{where} has {found[0]}, which an editor would ask you for. Set an environment "
                "variable, and write ${env:NAME}."
            )
        text = known.get(found[1], os.environ.get(name))
        if text is None and not has_default:
            raise UserError(f"{where} has {found[0]}, and {name} is not set. Export it.")
        return text or default

    return re.sub(r"\$\{([^{}]+)\}", replacement, value)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _read_env(path: Path) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(_read_text(path).splitlines(), 1):
        form = r"""\s*(?:export\s+)?([\w.]+)\s*=\s*(?:"(.*)"|'(.*)'|([^"'].*?)??)(?:\s+#.*)?\s*"""
        if found := re.fullmatch(form, line):
            variables[found[1]] = found[2] or found[3] or found[4] or ""
        elif line.strip() and not line.lstrip().startswith("#"):
            raise UserError(f"{path}, line {number} is not NAME=value on one line. Mend it.")
    return variables


def _hidden(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= MIN_SECRET else text
    return text
