"""Bad links and tight brokers."""

import pytest

import fedbus
from tests.brokers import Mosquitto
from tests.end_to_end import toy
from tests.end_to_end.harness import json_lines, wait_for
from tests.proxy import Proxy

MEGABYTE = 250_000  # numbers


def lone_device(fleet, link, *options):
    fleet.server("s1", "--coordinator")
    own = "--trainer", toy.TRAINER, "--data", fleet.folder, "--broker", link.url
    agent = fleet.agent("d1", *own, *options)
    fleet.gathered(1, 1)
    return agent


def submit(fleet, rounds, size, **settings):
    job = toy.write_job(fleet.folder, rounds, size, min_devices=1, **settings)
    return fleet.start("submit", "submit", job, "--wait", "--json")


def check_one_round(fleet, waiting, size):
    assert waiting.wait() == 0
    line, _ = json_lines(waiting.output)
    assert (line["outcome"], line["updates"]) == ("committed", 1)
    assert toy.trainings(fleet.folder) == [("d1", 1)]
    fleet.command("export", "model.npz")
    toy.check_model(fleet.folder / "model.npz", ["d1"], [1], size)


def test_an_upload_that_is_cut_goes_on_from_where_it_was(fleet):
    size = 8 * MEGABYTE
    with Proxy(fleet.url) as link:
        lone_device(fleet, link)
        link.cut_after(up=6_000_000)

        check_one_round(fleet, submit(fleet, 1, size), size)

        assert link.connections == 2
        assert link.bytes_up < 8_000_000 + 3_000_000  # from the start, it would be 6 more


def test_training_for_ten_keepalives_keeps_the_connection(fleet):
    with Proxy(fleet.url) as link:
        lone_device(fleet, link, "--keepalive", 1)

        check_one_round(fleet, submit(fleet, 1, 8, extra={"seconds": 10}), 8)

        assert link.connections == 1


def test_a_download_that_takes_five_keepalives_completes(fleet):
    with Proxy(fleet.url, rate=200_000) as link:
        lone_device(fleet, link, "--keepalive", 1)
        waiting = submit(fleet, 1, MEGABYTE)
        wait_for(lambda: toy.trainings(fleet.folder))
        link.rate = None

        check_one_round(fleet, waiting, MEGABYTE)


def test_an_agent_whose_link_stalls_in_silence_comes_back(fleet):
    with Proxy(fleet.url) as link:
        agent = lone_device(fleet, link, "--keepalive", 1)
        link.stall()
        waiting = submit(fleet, 1, 8)
        wait_for(lambda: "fell silent" in agent.log)
        link.resume()

        assert waiting.wait() == 0
        *_, line, _ = json_lines(waiting.output)
        assert (line["outcome"], line["updates"]) == ("committed", 1)


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ("max_queued_messages 3\nmax_packet_size 110000", "5"),  # some fifty chunks
        ("message_size_limit 131072", "5"),
        ("max_packet_size 131072", "5"),
        ("max_packet_size 131072", "3.1.1"),
    ],
)
def test_a_model_of_five_megabytes_passes_a_tight_broker(tmp_path, settings, version):
    size = 5 * MEGABYTE
    with Mosquitto(settings, stock=True) as broker:
        fedbus.run(
            toy.write_job(tmp_path, 1, size),
            devices=2,
            servers=2,
            trainer=toy.TRAINER,
            broker=broker.url,
            mqtt_version=version,
            out=tmp_path / "out",
        )

    toy.check_model(tmp_path / "out/weights.npz", ["device-1", "device-2"], [1], size)
