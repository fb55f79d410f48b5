import asyncio
import random
import subprocess
import tracemalloc

import pytest
from structlog.testing import capture_logs

from fedbus_broker.local.start import free_port
from fedbus_broker.mqtt import connection
from fedbus_core import limits
from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Publish, Subscribe
from tests.broker.conftest import tls_settings
from tests.broker.toys import Toy, in_loop, running, shell_for, until
from tests.brokers import Mosquitto
from tests.proxy import Proxy


async def failure(url, **options):
    with pytest.raises(FedbusError) as caught:
        await shell_for(url, Toy(), patience=0, **options).run()
    return str(caught.value)


@in_loop
async def test_messages_of_every_size_arrive_whole_and_in_order(way):
    url, options = way
    noise = random.Random(0).randbytes
    sizes = [0, 1, 120, 505, 506, 507, 512, 16_380, limits.MESSAGE_BYTES, 3, 300_000, *[9] * 300]
    sent = [("t/é", noise(size), False) for size in sizes] + [("t/" + "long" * 200, b"\0", False)]
    toy = Toy("t/#")
    async with running(url, toy, **options):
        toy.do(*(Publish(*message) for message in sent))
        await until(lambda: len(toy.messages) == len(sent))
    assert toy.messages == sent
    assert {type(payload) for _, payload, _ in toy.messages} == {bytes}


@in_loop
async def test_a_dropped_connection_leaves_its_retained_will(way):
    url, options = way
    early, late, bystander = Toy("status"), Toy("status"), Toy()
    async with running(url, early, **options):
        async with running(url, Toy(will=Publish("status", b"gone", retain=True)), **options):
            pass
        await until(lambda: early.messages)
        async with running(url, late, **options), running(url, bystander, **options):
            await until(lambda: late.messages)
    assert early.messages == [("status", b"gone", False)]
    assert late.messages == [("status", b"gone", True)]
    assert bystander.messages == []


@in_loop
async def test_a_broker_that_retains_nothing_still_passes_messages_and_wills():
    listener, talker = Toy("status"), Toy(will=Publish("status", b"gone", retain=True))
    with Mosquitto("retain_available false") as broker:
        async with running(broker.url, listener):
            async with running(broker.url, talker):
                talker.do(Publish("status", b"here", retain=True))
                await until(lambda: listener.messages)
            await until(lambda: len(listener.messages) == 2)
    assert listener.messages == [("status", b"here", False), ("status", b"gone", False)]


@in_loop
async def test_a_clean_stop_sends_the_last_words_and_no_will(way):
    url, options = way
    words = [("t", bytes([number]) * 20_000, False) for number in range(30)] + [("t", b".", False)]

    class Talker(Toy):
        def on_stop(self):
            self.effects += [Publish(*word) for word in words]
            self.stopped = True

    watcher, talker = Toy("t"), Talker("t", will=Publish("t", b"died"))
    async with running(url, watcher, **options), running(url, talker, **options) as task:
        talker.shell.stop()
        await task
        await until(lambda: len(watcher.messages) >= len(words))
        await watcher.sync()
    assert watcher.messages == words


@in_loop
async def test_subscriptions_take_effect_before_a_later_publish(way):
    url, options = way
    toy = Toy()
    async with running(url, toy, **options):
        toy.do(*(Subscribe(f"t/{number}") for number in range(50)), Publish("t/49", b"x"))
        await toy.sync()
    assert toy.messages == [("t/49", b"x", False)]


@in_loop
async def test_properties_from_another_client_are_not_taken_for_payload(mosquitto):
    toy = Toy("t")
    async with running(mosquitto.url, toy):
        command = f"mosquitto_pub -h 127.0.0.1 -p {mosquitto.port} -V 5 -t t -m text"
        odd = ["-D", "publish", "user-property", "a", "\ufeff" * 300]  # paho's decoder refuses it
        subprocess.run([*command.split(), *odd], check=True)
        await until(lambda: toy.messages)
    assert toy.messages == [("t", b"text", False)]


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@in_loop
async def test_a_huge_message_is_never_held(version, tmp_path):
    huge = tmp_path / "huge"
    huge.write_bytes(bytes(20 * limits.MIB))
    toy = Toy("t")
    with Mosquitto(stock=True) as broker:
        async with running(broker.url, toy, version=version):
            command = f"mosquitto_pub -h 127.0.0.1 -p {broker.port} -q 1 -t t -f"
            subprocess.run([*command.split(), huge], check=True)
            tracemalloc.start()
            try:
                toy.do(Publish("t", b"after"))
                await toy.sync()
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    assert toy.messages == [("t", b"after", False)]
    assert "disconnect" not in toy.events
    assert peak < 4 * limits.MIB


@in_loop
async def test_a_publish_past_the_brokers_limit_is_named_and_keeps_the_connection():
    toy = Toy("t")
    with Mosquitto("max_packet_size 1000", stock=True) as broker, capture_logs() as logs:
        async with running(broker.url, toy):
            toy.do(Publish("t", bytes(1000)), Publish("t", bytes(990)))
            await toy.sync()
    assert toy.messages == [("t", bytes(990), False)]
    assert [line["limit"] for line in logs if "too large" in line["event"]] == [1000]


@in_loop
async def test_a_frozen_broker_bounds_what_waits_to_be_sent(mosquitto, monkeypatch):
    monkeypatch.setattr(connection, "BACKLOG_BYTES", 2 * limits.MIB)
    toy = Toy("t")
    async with running(mosquitto.url, toy):
        with mosquitto.frozen():
            toy.do(*[Publish("t", bytes(limits.CHUNK_BYTES))] * 200)
        await until(lambda: len(toy.messages) >= 2)
        while toy.messages[-1][1]:  # until a new publish gets through
            toy.do(Publish("t", b""))
            await asyncio.sleep(0.01)
    assert sum(len(payload) for _, payload, _ in toy.messages) < 40 * limits.MIB
    assert "disconnect" not in toy.events


@in_loop
async def test_keepalive_tells_a_stall_from_a_slow_or_idle_link(mosquitto):
    """The four cases run side by side, since each takes seconds."""
    payload = bytes(500_000)  # five keepalives at the proxy's rate
    idle, stalled, downloader, uploader = Toy("up"), Toy(), Toy("down"), Toy()
    with Proxy(mosquitto.url, rate=100_000) as slow, Proxy(mosquitto.url) as stalling:
        async with (
            running(mosquitto.url, idle, keepalive=1),
            running(stalling.url, stalled, keepalive=1),
            running(slow.url, downloader, keepalive=1),
            running(slow.url, uploader, keepalive=1),
        ):
            stalling.stall()
            idle.do(Publish("down", payload))
            uploader.do(Publish("up", payload))
            await until(lambda: "disconnect" in stalled.events)
            stalling.resume()
            await until(lambda: stalled.events.count("connect") == 2)
            await until(lambda: idle.messages and downloader.messages)
            assert "disconnect" not in idle.events + downloader.events + uploader.events
    assert idle.messages[0][1] == downloader.messages[0][1] == payload


@in_loop
async def test_half_a_message_is_forgotten_when_the_link_is_cut(mosquitto):
    toy = Toy("t")
    with Proxy(mosquitto.url, delay=0.001) as proxy:
        async with running(proxy.url, toy):
            proxy.cut_after(down=50_000)
            toy.do(Publish("t", bytes(100_000)))
            await until(lambda: toy.events.count("connect") == 2)
            toy.do(Publish("t", b"next"))
            await toy.sync()
    assert toy.messages == [("t", b"next", False)]
    assert 50_000 < proxy.bytes_down < 51_000 < 100_000 < proxy.bytes_up


@in_loop
async def test_every_address_is_named_with_its_cause(embedded):
    port = free_port()
    text = await failure(f"mqtt://localhost:{port},{embedded.url}", version="5")
    assert f"mqtt://localhost:{port} (connection refused)" in text
    assert f"{embedded.url} (it does not speak this version of MQTT)" in text


@in_loop
async def test_a_server_that_is_no_broker_is_named():
    async def answer(reader, writer):
        await reader.read(1000)
        writer.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n" + b"." * 200)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        assert "not MQTT" in await failure(f"mqtt://127.0.0.1:{port}")
        assert "HTTP 400" in await failure(f"ws://127.0.0.1:{port}")


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@in_loop
async def test_a_password_is_checked_and_never_shown(version, tmp_path):
    file = tmp_path / "passwords"
    broker = Mosquitto(f"user root\npassword_file {file}")
    subprocess.run(["mosquitto_passwd", "-c", "-b", file, "me", "right@"], check=True)
    with broker:
        text = await failure(broker.url.replace("//", "//me:hunter2@"), version=version)
        assert "not authorised" in text
        assert "hunter2" not in text
        async with running(broker.url.replace("//", "//me:right%40@"), Toy(), version=version):
            pass


@in_loop
async def test_certificates_and_host_names_are_checked(certificates):
    good, key = certificates / "good.pem", certificates / "good.key"
    demanding = f"cafile {good}\nrequire_certificate true"
    with Mosquitto(tls_settings(certificates, "good") + demanding) as broker:
        url = f"mqtts://127.0.0.1:{broker.port}"
        assert "certificate: self" in await failure(url)
        assert "certificate: self" in await failure(url, ca=certificates / "stranger.pem")
        assert "mismatch" in await failure(f"mqtts://localhost:{broker.port}", ca=good)
        await failure(url, ca=good)
        async with running(url, Toy(), ca=good, cert=good, key=key):
            pass
    with Mosquitto(tls_settings(certificates, "expired")) as broker:
        text = await failure(f"mqtts://127.0.0.1:{broker.port}", ca=certificates / "expired.pem")
        assert "expired; check this machine's clock" in text
