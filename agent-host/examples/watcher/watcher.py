"""An agent with a loop of its own. Its message is a city, and it calls its model only when something has changed."""

import json

import wit_world
from componentize_py_types import Err
from wit_world.imports import host


def compare(before: str, now: str) -> str:
    prompt = f"Say in a sentence what has changed.\n\nBefore:\n{before}\n\nNow:\n{now}"
    return host.call_model([host.Message(host.Role.USER, prompt, [], None, None)], []).text


def watch(brief: host.Brief) -> str:
    city = brief.payload.strip()
    name = "hotels-" + city.encode().hex()[:48]
    now = host.call_tool("travel.search", json.dumps({"city": city}), "to see whether they have changed").text
    before = next((note.text for note in brief.notes if note.name == name), "")
    host.remember(host.Memory_Write((name, now)))
    if now == before:
        news, goes_on = "Nothing has changed.", True
    else:
        news = compare(before, now)
        goes_on = host.ask_owner(f"{news}\nShall I keep watching {city}?").strip().lower().startswith("y")
    host.set_trigger(name, host.When_After("1h") if goes_on else host.When_Never(), city)
    return news


class WitWorld(wit_world.WitWorld):
    def handle(self, brief: host.Brief) -> str:
        try:
            return watch(brief)
        except Err as error:
            raise Err(f"{error.value.code}: {error.value.message}") from error
