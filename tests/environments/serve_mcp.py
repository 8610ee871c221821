"""python serve_mcp.py PORT TRANSPORT"""

import io
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server, kept = MCPServer("notes", log_level="CRITICAL"), []


class Note(BaseModel):
    text: str


@server.tool()
def keep(note: Note, times: int = 1) -> int:
    """Keep a note, and count the notes."""
    kept.extend([note] * times)
    return len(kept)


@server.tool()
def refuse() -> str:
    raise ToolError("Not today.")


@server.tool()
def whoami(context: Context) -> str:
    return f"You are {context.request_context.request.headers['authorization']}."


@server.tool()
def draw() -> Image:
    import PIL.Image

    PIL.Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return Image(data=file.getvalue(), format="png")


@server.tool()
def die() -> str:
    os._exit(1)


if __name__ == "__main__":
    with Path("pids.txt").open("a") as file:
        print(os.getpid(), file=file)
    where = {} if sys.argv[2] == "stdio" else {"host": "127.0.0.1", "port": int(sys.argv[1])}
    server.run(sys.argv[2], **where)
