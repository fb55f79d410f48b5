"""The fleet's devices, merged from what each server knows."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fedbus.client.client import Client
from fedbus_core.job_state import RoundOf
from fedbus_core.protocol.operator import DeviceView
from fedbus_core.values import DEFAULT_MODEL

DeviceRow = dict[str, Any]  # a line of `fedbus devices --json`
DeviceReport = tuple[str, DeviceView]  # with the site


@dataclass(frozen=True)
class DeviceFilter:
    """Selects the devices that meet all of its conditions."""

    text: str = ""  # each of its words is part of the id, site, version, state, error, or a tag
    site: str | None = None
    tags: frozenset[str] = frozenset()
    online: bool | None = None
    failing: bool = False

    def apply(self, devices: Iterable[DeviceRow]) -> list[DeviceRow]:
        words = self.text.lower().split()
        return [
            device
            for device in devices
            if self.site in (None, device["site"]) and self.online in (None, device["online"])
            if self.tags.issubset(device["tags"]) and (device["error"] or not self.failing)
            if all(word in _text(device) for word in words)
        ]


async def read_devices(client: Client) -> list[DeviceRow]:
    """All devices, sorted by id. This needs a leader and a server, but no quorum."""
    state = await client.staffed()
    pages = await asyncio.gather(*(_ask(client, server) for server in state.servers))
    job = state.committed.latest() if state.committed else None
    return merge((report for found in pages for report in found), job.id if job else None)


def merge(reports: Iterable[DeviceReport], job: str | None) -> list[DeviceRow]:
    """Makes one row for each device from the servers' reports.

    Every server at a site hears a device's hello, but only its home server sees it train.
    """

    def recency(counted: RoundOf) -> tuple[bool, int]:
        return counted.job == job, counted.round

    def freshness(report: DeviceReport) -> tuple[bool, bool, float]:
        view = report[1]
        return not view.online, view.heard is None, view.heard or 0

    by_id: dict[str, list[DeviceReport]] = {}
    for report in reports:
        by_id.setdefault(report[1].id, []).append(report)
    devices = []
    for _, seen in sorted(by_id.items()):
        seen.sort(key=freshness)
        site, view = seen[0]
        counted = max((v.counted for _, v in seen if v.counted), key=recency, default=None)
        error = next((v.error for at, v in seen if v.error and at == site), None)
        holds = {model: origin._asdict() for model, origin in view.holds.items()}
        merged = {
            "counted": _named(counted),
            "released": holds.get(DEFAULT_MODEL),
            "holds": holds,
            "personal": list(view.personal),
            "error": error,
        }
        devices.append({"id": view.id, "site": site} | vars(view) | merged)
    return devices


async def _ask(client: Client, server: str) -> list[DeviceReport]:
    found: list[DeviceReport] = []
    while page := await client.list_devices(server, found[-1][1].id if found else ""):
        found += [(page.site, view) for view in page.devices]
        if not (page.more and page.devices):
            break
    return found


def _named(round: RoundOf | None) -> dict[str, Any] | None:
    return round._asdict() if round else None


def _text(device: DeviceRow) -> str:
    fields = (device[name] or "" for name in ("id", "site", "version", "error"))
    state = "online" if device["online"] else "offline", "failing" if device["error"] else ""
    return " ".join([*fields, *state, *device["tags"]]).lower()
