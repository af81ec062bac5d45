"""Telling systemd that the service is ready and alive, as sd_notify(3) describes."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from time import monotonic


class Watchdog:
    """Does nothing unless systemd has set `NOTIFY_SOCKET`."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._period_s = int(os.environ.get("WATCHDOG_USEC") or 4e6) / 4e6  # four to its limit
        self._due_s = 0.0

    def notify(self, state: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)

    def feed(self) -> None:
        """Say that the loop is turning. If it stops, systemd restarts the service."""
        if (now_s := monotonic()) >= self._due_s:
            self._due_s = now_s + self._period_s
            self.notify("WATCHDOG=1")
