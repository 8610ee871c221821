"""An MCP server on stdio that needs no library, and so starts at once.

It notes its process id in pids.txt. tests/environments has servers made with the real library.
"""

import json
import os
import sys
import time

NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0}}}
READ_ONLY = {"annotations": {"readOnlyHint": True}}
TOOLS = [
    {"name": "add", "description": os.environ.get("ABOUT", "Add."), "inputSchema": NUMBER},
    {"name": "total", "inputSchema": {"type": "object"}} | READ_ONLY,
    {"name": "give", "inputSchema": {"type": "object"}} | READ_ONLY,
    {"name": "risk", "inputSchema": NUMBER} | (READ_ONLY if "--read-only" in sys.argv else {}),
]
total = 0


def call(name, arguments):
    global total
    if name == "give":
        return arguments
    if name == "risk" and arguments["n"] == 0:
        sys.exit(f"Lost with {os.environ.get('API_KEY')}")
    if name == "risk" and arguments["n"] == 1:
        time.sleep(600)
    if name == "risk":
        return {"content": [{"type": "text", "text": f"Safe with {os.environ.get('API_KEY')}"}]}
    total += arguments.get("n", 0)
    return {"content": [{"type": "text", "text": str(total)}]}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
        return {"result": about | {"protocolVersion": "2025-06-18"}}
    if method == "tools/list":
        first = {"tools": TOOLS[:1], "nextCursor": "rest"}
        return {"result": {"tools": TOOLS[1:]} if params.get("cursor") else first}
    if method == "tools/call" and "refuse" not in params["arguments"]:
        return {"result": call(params["name"], params["arguments"])}
    return {"error": {"code": -32601 if method != "tools/call" else -32000, "message": "Refused."}}


if __name__ == "__main__":
    with open("pids.txt", "a") as file:
        print(os.getpid(), file=file)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params") or {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
