"""An MCP server with the shop's two tools, at http://127.0.0.1:8765/mcp."""

import shop
from mcp.server import MCPServer

server = MCPServer("shop", log_level="WARNING")


@server.tool()
def get_price(item: str) -> str:
    """Get an item's price, in its seller's currency."""
    if item.lower() not in shop.ITEMS:
        return "There is no such item."
    return "{} {}".format(*shop.price_of(item))


@server.tool()
def convert(amount: float, source: str, target: str) -> str:
    """Convert money between currencies, such as from USD to EUR."""
    return f"{shop.exchange(amount, source, target)} {target}"


if __name__ == "__main__":
    server.run("streamable-http", port=8765, stateless_http=True, json_response=True)
