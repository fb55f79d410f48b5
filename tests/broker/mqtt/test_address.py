import traceback

import pytest

from fedbus_broker.mqtt.address import Address, Broker
from fedbus_core.errors import FedbusError

SECRET = "hunter2"


def test_urls_give_addresses_with_default_ports():
    broker = Broker.parse(" mqtt://a, MQTTS://b.example/,ws://[::1]:9001,wss://me:p%40,s@c/x?t=1,")
    assert broker.addresses == (
        Address("mqtt", "a", 1883),
        Address("mqtts", "b.example", 8883),
        Address("ws", "::1", 9001, "/mqtt"),
        Address("wss", "c", 443, "/x?t=1", "me", "p@,s"),
    )
    assert (
        str(broker) == "mqtt://a:1883, mqtts://b.example:8883, ws://[::1]:9001/mqtt, wss://c:443/x"
    )


def test_a_login_in_the_url_comes_before_the_options():
    broker = Broker.parse("mqtt://a,mqtt://me:mine@b", user="all", password="ours")
    assert [broker.login(address) for address in broker.addresses] == [
        ("all", "ours"),
        ("me", "mine"),
    ]


def test_a_password_never_shows():
    broker = Broker.parse(f"wss://me:{SECRET}@a/?token={SECRET}", user="me", password=SECRET)
    assert SECRET not in f"{broker} {broker!r}"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "must begin with"),
        ("localhost:1883", "must begin with"),
        (f"http://me:{SECRET}@a", "must begin with"),
        (f"mqtt://me:{SECRET}@", "host name"),
        ("mqtt://a,b", "host name"),
        ("mqtt://a..b", "host name"),
        (f"mqtt://me:{SECRET}", "port"),
        ("mqtt://a:0", "port"),
        ("mqtt://a,mqtt://b:70000", "URL 2 needs a port"),
        (f"ws://me:12/{SECRET}@a", "%2F"),
        (f"mqtt://me:[{SECRET}@a", "cannot be read"),
        ("mqtt://a/topic", "path"),
        (f"mqtt://:{SECRET}@a", "without a user"),
    ],
)
def test_a_bad_url_gets_its_cause(url, cause):
    with pytest.raises(FedbusError, match=cause) as caught:
        Broker.parse(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_bad_options_get_their_cause(certificates):
    good, key = certificates / "good.pem", certificates / "stranger.key"
    for url, options, cause in [
        ("mqtt://a", {"keepalive": 0}, "keepalive"),
        ("mqtt://a", {"version": "4"}, "5 or 3.1.1"),
        ("mqtt://a", {"ca": good}, "not encrypted"),
        ("mqtts://a", {"ca": certificates / "none"}, "No such file"),
        ("mqtts://a", {"ca": key}, "PEM"),
        ("mqtts://a", {"key": key}, "without its certificate"),
        ("mqtts://a", {"cert": good, "key": key}, "matching pair"),
    ]:
        with pytest.raises(FedbusError, match=cause):
            Broker.parse(url, **options)
