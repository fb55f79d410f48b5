"""Mosquitto's configuration for a fleet's own broker, and for a site's bridge to the hub."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedbus_broker.local.start import TUNING
from fedbus_broker.mqtt.address import Address
from fedbus_broker.security.acl import crossing, user_name
from fedbus_core.protocol.topics import Topics

CONFIGURATION, RULES, REVOKED = "mosquitto.conf", "access.acl", "revoked.pem"
CA, CERT, KEY = "ca.pem", "cert.pem", "key.pem"
# TLS 1.3's usual three. AES-128 comes first, since every byte of a model is encrypted twice.
CIPHERS = "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"


def listeners(folder: Path, port: int, interfaces: Sequence[str]) -> Iterator[str]:
    """`folder` holds the files named above. Without `interfaces` it listens on all."""
    yield "# Written by `fedbus fleet`, which replaces it. Put your own settings in conf.d/*.conf."
    yield from TUNING.splitlines()
    yield from ("log_type error", "log_type information")
    if os.geteuid() == 0:
        yield "user root"  # or it would become another user, who cannot read its key
    # Mosquitto 2.1 prefers a plugin to `acl_file`. 2.0 lacks it, and each system has it elsewhere.
    yield from ("allow_anonymous false", f"acl_file {folder / RULES}", "")
    # A listener's settings in conf.d apply to the last one written, so that is the first host's.
    for interface in reversed(interfaces or [""]):
        yield f"listener {port} {interface}".rstrip()
        yield from (f"cafile {folder / CA}", f"certfile {folder / CERT}", f"keyfile {folder / KEY}")
        yield from (f"crlfile {folder / REVOKED}", "require_certificate true")
        yield f"ciphers_tls1.3 {CIPHERS}"
        yield from ("use_identity_as_username true", "use_username_as_clientid true")
    yield f"include_dir {folder / 'conf.d'}"


def bridge(topics: Topics, site: str, hub: Sequence[Address], kit: Path) -> Iterator[str]:
    """The lines that bridge a site to the hub. The site connects, so it needs no open port."""
    name = user_name("site", site)
    yield from ("", "connection hub", f"addresses {' '.join(f'{a.host}:{a.port}' for a in hub)}")
    yield from (f"remote_clientid {name}", f"local_clientid {name}")
    yield from (f"bridge_cafile {kit / CA}", f"bridge_certfile {kit / CERT}")
    yield f"bridge_keyfile {kit / KEY}"
    # Fedbus repeats what is lost, so a backlog from an outage would only be in the way.
    yield from ("cleansession true", "notifications false")
    yield from ("keepalive_interval 10", "restart_timeout 2")
    inward, outward = crossing(topics, site)
    yield from (f"topic {topic} in 0" for topic in inward)
    yield from (f"topic {topic} out 0" for topic in outward)
