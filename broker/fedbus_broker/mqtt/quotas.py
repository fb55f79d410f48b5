"""The limits of hosted brokers that drop or delay what goes past them, without a word."""

import math
import re
from typing import NamedTuple

from fedbus_broker.mqtt.address import Address

AWS_IOT_CORE = re.compile(r"[\w-]+\.iot\.[\w-]+\.amazonaws\.com(\.cn)?\.?")


class Quotas(NamedTuple):
    """For one connection and each of its directions, in a second."""

    messages: float = math.inf
    throughput: float = math.inf  # bytes


def quotas_of(address: Address) -> Quotas:
    return Quotas(100, 500_000) if AWS_IOT_CORE.fullmatch(address.host) else Quotas()
