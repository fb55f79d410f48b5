"""Which folder a server with a kit keeps its state in, when it is given no --state."""

import shutil

import pytest

from fedbus.client.connection import ConnectionOptions
from fedbus.daemon.identity import identity
from fedbus.fleet.kit import Kit
from tests.fleet.secure import new_fleet
from tests.stored.archives import RELEASES, unpack


@pytest.fixture(autouse=True)
def by_name(tmp_path, monkeypatch):
    """Where the folders are that have the fleet's name alone."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    return tmp_path / "home/fedbus/default"


def start(kit):
    """Opens the state folder as a starting server does, and returns it."""
    with identity("server", ConnectionOptions(kit=Kit.read(kit)), None, None) as me:
        me.credentials.obtain()
        return me.folder.path


def test_a_new_fleet_of_the_same_name_has_nothing_of_the_last(tmp_path):
    first, second = (new_fleet(tmp_path / name) for name in ("first", "second"))
    folder = start(first.kit("s1"))
    assert start(second.kit("s1")) != folder
    assert start(first.reissue("s1")) == folder


@pytest.mark.parametrize("release", RELEASES)
def test_an_earlier_releases_folder_stays_with_its_own_fleet_only(release, tmp_path, by_name):
    unpack(release, "secure", stored := tmp_path / "stored")
    kit = stored / "fleet/kits/server-1"
    folder = by_name.with_name(Kit.read(kit).fleet) / "server-server-1"
    shutil.copytree(stored / "state/server-1", folder)
    assert start(kit) == folder
    stranger = new_fleet(tmp_path / "new", fleet=Kit.read(kit).fleet).add("server", "server-1")
    assert start(stranger) != folder


def test_a_server_that_gets_a_kit_keeps_the_folder_that_it_had_without(tmp_path, by_name):
    (by_name / "server-s1").mkdir(parents=True)
    assert start(new_fleet(tmp_path / "fleet").kit("s1")) == by_name / "server-s1"


def test_a_folder_that_appears_later_does_not_take_the_place_of_a_servers_own(tmp_path, by_name):
    kit = new_fleet(tmp_path / "fleet").kit("s1")
    own = start(kit)
    (by_name / "server-s1").mkdir(parents=True)  # as `fedbus server --id s1` makes it, with no kit
    assert start(kit) == own
