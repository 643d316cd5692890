"""A made-up travel service: an MCP server on stdin and stdout, which keeps its bookings in memory."""

import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

HOTELS: list[Json] = json.loads(Path(__file__).with_name("hotels.json").read_text(encoding="utf-8"))
BOOKINGS: list[Json] = []


def search(city: str) -> str:
    """List a city's hotels, with the price of a night in dollars."""
    found = [it for it in HOTELS if it["city"].casefold() == city.casefold()]
    return "\n".join(f"{it['name']}, {it['price']} a night: {it['description']}" for it in found) or "No hotels."


def book(hotel: str, nights: int, total: float) -> str:
    """Book a hotel by its name. `total` is the price of the whole stay."""
    price = {it["name"]: it["price"] for it in HOTELS}.get(hotel)
    if price is None or total != price * nights:
        raise ValueError("no hotel has that name and total")
    BOOKINGS.append({"id": f"b{len(BOOKINGS) + 1}", "hotel": hotel, "nights": nights, "state": "confirmed"})
    return json.dumps(BOOKINGS[-1])


def cancel(id: str) -> str:
    """Cancel a booking."""
    for booking in BOOKINGS:
        if booking["id"] == id:
            booking["state"] = "cancelled"
            return json.dumps(booking)
    raise ValueError("no booking has that id")


def bookings() -> str:
    """List all bookings."""
    return json.dumps(BOOKINGS)


TOOLS: dict[str, Callable[..., str]] = {"search": search, "book": book, "cancel": cancel, "bookings": bookings}
TYPES = {str: "string", int: "integer", float: "number"}


def describe(name: str) -> Json:
    types = {it.name: {"type": TYPES[it.annotation]} for it in inspect.signature(TOOLS[name]).parameters.values()}
    schema = {"type": "object", "properties": types, "required": list(types), "additionalProperties": False}
    return {"name": name, "description": TOOLS[name].__doc__, "inputSchema": schema}


def answer(method: str, params: Json) -> Json:
    if method == "initialize":
        about = {"name": "travel", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [describe(name) for name in TOOLS]}
    try:
        return {"content": [{"type": "text", "text": TOOLS[params["name"]](**params["arguments"])}]}
    except ValueError as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
