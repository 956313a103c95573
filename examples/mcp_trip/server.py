"""The agent's tools, as an MCP server over stdio. A booking adds a line to bookings.txt."""

from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("trip", log_level="WARNING")


@server.tool()
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return {"Paris": "18C and cloudy", "Rome": "24C and sunny"}.get(city, "Error: no station there")


@server.tool()
def book_hotel(city: str, nights: int = 1) -> str:
    """Book a hotel room."""
    with Path("bookings.txt").open("a") as bookings:
        print(city, nights, file=bookings)
    return f"Booked {nights} nights in {city}."


server.run()
