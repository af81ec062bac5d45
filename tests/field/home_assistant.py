"""A real Home Assistant with only its MQTT integration, for that program's own Python to run.

It takes a broker's port and a folder, which may hold automations.yaml. Each line of stdin is a
service call, as a JSON list of domain, service and data. Each line of stdout is a new state, or a
warning from its log.
"""

import asyncio
import json
import logging
import sys
from pathlib import Path
from types import SimpleNamespace

from homeassistant import bootstrap, config_entries, core, loader
from homeassistant.components import mqtt
from homeassistant.setup import async_setup_component
from homeassistant.util.yaml import load_yaml


def say(**message):
    print(json.dumps(message, default=str), flush=True)


class Warnings(logging.Handler):
    def emit(self, record):
        say(warning=self.format(record))


async def main(port, folder):
    logging.getLogger("homeassistant").addHandler(Warnings(logging.WARNING))
    Path(folder, "configuration.yaml").touch()
    hass = core.HomeAssistant(folder)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    hass.config.components.update(("http", "file_upload", "websocket_api"))  # it serves no page
    hass.http = SimpleNamespace(register_view=lambda view: None)

    @core.callback
    def changed(event):
        if state := event.data["new_state"]:
            attributes = dict(state.attributes)
            if state.domain == "image":
                picture = hass.data["image"].get_entity(state.entity_id)._last_image
                attributes["bytes"] = (picture or b"").hex()
            say(entity=state.entity_id, state=state.state, attributes=attributes)

    hass.bus.async_listen("state_changed", changed)
    await async_setup_component(hass, "homeassistant", {})
    await hass.async_start()
    entry = config_entries.ConfigEntry(
        domain="mqtt",
        title="mqtt",
        data={"broker": "127.0.0.1", "port": int(port)},
        options={},
        source="user",
        version=mqtt.CONFIG_ENTRY_VERSION,
        minor_version=mqtt.CONFIG_ENTRY_MINOR_VERSION,
        unique_id=None,
        discovery_keys={},
        subentries_data=None,
    )
    await hass.config_entries.async_add(entry)
    if (automations := Path(folder, "automations.yaml")).exists():
        await async_setup_component(hass, "automation", {"automation": load_yaml(automations)})
    while line := await asyncio.to_thread(sys.stdin.readline):
        await hass.services.async_call(*json.loads(line), blocking=True)
    await hass.async_stop()


asyncio.run(main(*sys.argv[1:]))
