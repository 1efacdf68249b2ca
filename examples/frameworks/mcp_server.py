"""The shop's database as an MCP server on stdio: python mcp_server.py DATABASE"""

import sys

from mcp.server import MCPServer
from shop import run_sql

server = MCPServer("shop", log_level="WARNING")


@server.tool()
def query(sql: str) -> str:
    """Run one SELECT statement."""
    return run_sql(sys.argv[1], sql)


if __name__ == "__main__":
    server.run()
