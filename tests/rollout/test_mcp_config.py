import json
import sys
from pathlib import Path

import pytest

import grpo
from grpo.rollout.mcp_config import read_servers
from scripted import last_digit, train

ENTRY = {"command": "python", "args": ["a//b.py", "/* é */", "x,]"], "env": {"A": "1"}}
CLEAN = json.dumps({"mcpServers": {"a": ENTRY}}, indent=1, ensure_ascii=False)


def read(content, name="mcp.json"):
    (path := Path(name).absolute()).parent.mkdir(exist_ok=True)
    text = content if isinstance(content, bytes) else json.dumps({"mcpServers": {"a": content}})
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_servers(str(path))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", ' // "a\r\n').encode(),
        ("/* a\n*/" + CLEAN.replace('"1"', '"1", /* b */')).encode(),
        CLEAN.replace("mcpServers", "servers").encode(),
        f'{{"editor.fontSize": 9, "mcp": {CLEAN}}}'.encode(),
        ENTRY | {"type": "stdio", "disabled": False, "autoApprove": ["x"], "headers": {}},
        ENTRY | {"env": {"A": 1, "B": None}},
        json.dumps({"mcpServers": {"a": ENTRY, "b": {"disabled": True, "x": 1}}}).encode(),
    ],
)
def test_a_file_as_editors_save_it_gives_the_clean_files_servers(content):
    assert read(content) == read(CLEAN.encode())
    assert read(content)[0].args == ENTRY["args"]


def test_variables_and_folders(monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    Path(".env").write_text("# no\nexport A='x y' # no\nB=b#c\nC=\nD=old\n")
    args = ["${workspaceFolder}${/}a", "${env:GIVEN}", "${GIVEN:-no}", "${ABSENT:-else}"]
    entry = {"command": "python", "args": args, "envFile": ".env", "env": {"D": "new"}}
    (server,) = read(entry, ".vscode/mcp.json")
    assert server.args == [str(Path.cwd() / "a"), "yes", "yes", "else"]
    assert server.env == {"A": "x y", "B": "b#c", "C": "", "D": "new"}
    assert server.cwd == str(Path.cwd())
    Path("inner").mkdir()
    Path("inner/server.py").touch()
    for script, cwd in (("server.py", "inner"), ("inner/server.py", ".")):
        (server,) = read({"command": "python", "args": [script]}, "inner/mcp.json")
        assert server.cwd == str(Path(cwd).absolute())


@pytest.mark.parametrize(
    ("entry", "transport"),
    [
        ({"url": "http://127.0.0.1:1/mcp"}, "http"),
        ({"serverUrl": "http://127.0.0.1:1/sse"}, "sse"),
        ({"url": "http://127.0.0.1:1/sse", "type": "streamable-http"}, "http"),
    ],
)
def test_transports(entry, transport):
    assert read(entry)[0].transport == transport


def test_secrets_are_hidden_and_other_settings_only_in_errors():
    env = {"GITHUB_TOKEN": "secret-one", "ROOT": "/some/folder", "DB": "pg://me:secret-two@db/x"}
    (local,) = read({"command": "x", "args": ["--api-key", "secret-three"], "env": env})
    text = "secret-one secret-two secret-three /some/folder"
    assert local.without_secrets(text) == "*** *** *** /some/folder"
    assert local.without_settings(text) == "*** *** *** ***"
    headers = {"Authorization": "Bearer secret-one"}
    (remote,) = read({"url": "http://127.0.0.1:1/?key=secret-two", "headers": headers})
    assert remote.without_secrets("secret-one secret-two") == "*** ***"
    assert "secret" not in repr([local, remote])


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "args": ["--header", "Authorization: Bearer secret-one"]},
        {"command": "x", "args": ["--header=X-Api-Key:secret-one"]},
        {"command": "x", "args": ["${env:MY_TOKEN}"]},
        {"command": "x", "env": {"AUTH_HEADER": "Bearer secret-one"}},
        {"command": "x", "env": {"SETTINGS": '{"a": "${MY_TOKEN}"}'}},
        {"url": "http://127.0.0.1:1/${MY_TOKEN}/mcp"},
    ],
)
def test_a_secret_is_hidden_wherever_the_file_has_it(monkeypatch, entry):
    monkeypatch.setenv("MY_TOKEN", "secret-one")
    assert read(entry)[0].without_secrets("Bad secret-one.") == "Bad ***."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"servers": {"a": {}, "a": {}}}', "'a' appears twice"),
        (b'{"servers": {"a": {}}, "mcpServers": {"a": {}}}', "a server in both"),
        (b"[]", "has no server"),
        (b"\xe9\xe9\xe9", "not UTF-8"),
        ("python", "must be an object"),
        ({}, "either a command or a url"),
        (ENTRY | {"timeout": 60}, "'timeout'.*--tool-timeout"),
        (ENTRY | {"arg": ["x"]}, "has 'arg'"),
        (ENTRY | {"args": "a.py"}, "'args' must be a list"),
        (ENTRY | {"type": "http"}, "its type must be"),
        (ENTRY | {"envFile": "absent"}, "Cannot read"),
        (ENTRY | {"args": ["${input:key}"]}, "an editor would ask"),
        (ENTRY | {"args": ["${env:ABSENT}"]}, "ABSENT is not set"),
        ({"url": "ws://127.0.0.1:1"}, "must be an address"),
        ({"url": "http://127.0.0.1:1", "env": {"A": "1"}}, "'env', which a url cannot use"),
    ],
)
def test_refusals(content, message):
    with pytest.raises(grpo.UserError, match=message):
        read(content)


def test_without_the_library_it_says_how_to_install_it(monkeypatch):
    read(ENTRY)
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "grpo.rollout.mcp_client", raising=False)
    with pytest.raises(grpo.UserError, match=r'pip install "\.\[mcp\]"'):
        train(mcp="mcp.json", reward=last_digit)
