"""The connection to an MQTT broker."""

from __future__ import annotations

import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from edgefuse.errors import ConfigError, import_extra

USERNAME, PASSWORD = "EDGEFUSE_MQTT_USERNAME", "EDGEFUSE_MQTT_PASSWORD"
_logger = logging.getLogger("edgefuse")


@dataclass
class Broker:
    """Where the broker is, and how to trust it. Secrets come from the environment."""

    host: str = "localhost"
    port: int | None = None  # 1883, or 8883 with TLS
    prefix: str = "edgefuse"
    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def client(
        self, on_message: Callable[[str, bytes], None], on_refusal: Callable[[str], None]
    ) -> Any:
        """Return a paho client that will connect, subscribe and reconnect once its loop starts."""
        mqtt = import_extra("paho.mqtt.client", "mqtt")
        if not self.prefix or set(self.prefix) & set("+#"):
            raise ConfigError(f"the topic prefix {self.prefix!r} cannot be empty, or hold + or #.")
        client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        uses_tls = self._secure(client)
        port = self.port or (8883 if uses_tls else 1883)
        is_failing = False

        def connected(client: Any, _: Any, flags: Any, reason: Any, properties: Any) -> None:
            nonlocal is_failing
            if reason.is_failure:
                hint = f"Check {USERNAME} and {PASSWORD}."
                on_refusal(f"{self.host}:{port} refused the connection: {reason}. {hint}")
                return
            is_failing = False
            _logger.info("Connected to %s:%d.", self.host, port)
            # Readings take QoS 0 and a clean session, so that no broker holds old ones for us.
            client.subscribe([(f"{self.prefix}/readings/#", 0), (f"{self.prefix}/feedback", 1)])

        def failed(*_: Any) -> None:
            nonlocal is_failing
            if not is_failing:
                hint = ", or its certificate is not trusted" if uses_tls else ""
                _logger.warning("Cannot reach %s:%d%s. Retrying.", self.host, port, hint)
            is_failing = True

        def received(_: Any, __: Any, message: Any) -> None:
            if not message.retain:  # it could be days old
                on_message(message.topic[len(self.prefix) + 1 :], message.payload)

        client.on_connect, client.on_connect_fail, client.on_message = connected, failed, received
        client.on_disconnect = lambda _, __, ___, why, ____: failed() if why.is_failure else None
        client.on_subscribe = lambda *_: client.publish(
            f"{self.prefix}/status", "online", 1, retain=True
        )
        client.on_socket_open = lambda _, __, sock: sock.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )
        client.will_set(f"{self.prefix}/status", "offline", 1, retain=True)
        client.reconnect_delay_set(1, 10)
        try:
            client.connect_async(self.host, port, keepalive=20)
        except ValueError as error:
            raise ConfigError(f"{self.host}:{port} is not a broker's address: {error}") from None
        return client

    def _secure(self, client: Any) -> bool:
        uses_tls = bool(self.tls or self.ca_file or self.cert_file)
        if uses_tls:
            try:
                context = ssl.create_default_context(cafile=self.ca_file)
                if self.cert_file:
                    context.load_cert_chain(self.cert_file, self.key_file)
            except OSError as error:
                raise ConfigError(f"cannot load the TLS files: {error}.") from None
            client.tls_set_context(context)
        username, password = os.environ.get(USERNAME), os.environ.get(PASSWORD)
        if password and not username:
            raise ConfigError(f"{PASSWORD} is set, so {USERNAME} must be too.")
        if password and not uses_tls and not _is_loopback(self.host):
            raise ConfigError(f"the password would reach {self.host} unencrypted. Add --tls.")
        if username:
            client.username_pw_set(username, password)
        return uses_tls


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
