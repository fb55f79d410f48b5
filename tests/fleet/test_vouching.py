"""A device accepts three key holders that its fleet vouches for, and no forgery of one."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.kit import Kit
from fedbus.fleet.settings import Settings
from fedbus.fleet.vouching import check_holders, is_revoked, vouch
from fedbus_broker.security.certificates import DAY, Authority, key_digest, new_key, public_key
from fedbus_coordinator.holders import choose_holders
from fedbus_core.errors import DeviceError
from fedbus_core.secure.holders import Holder, VouchedHolder
from tests.stored.archives import RELEASES, unpack

DEVICES = ["d1", "enrolment", "north/north.d1", "north/enrolment"]
NOT_VOUCHED = "No certificate of this fleet vouches"


class Kits:
    """A hub with the sites north and south. A site's kit is named as SITE/ID."""

    def __init__(self, path, days=730):
        given = Settings(fleet="pumps", topic_prefix="f", hosts=["localhost"], port=1, days=days)
        with FleetFolder.create(path, given) as hub:
            for role, id in [("server", "s1"), ("server", "s2"), ("server", "s3")]:
                hub.add(role, id, coordinates=True)
            for role, id in [("coordinator", "c1"), ("device", "d1"), ("operator", "me")]:
                hub.add(role, id)
            hub.add("enrolment", "enrolment")
            for site in "north", "south":
                folder = FleetFolder(hub.add_site(site, ("localhost",), 2))
                folder.add("server", f"{site}-2")
                folder.add("device", f"{site}.d1")
        self.hub = FleetFolder(path)
        self.north = FleetFolder(self.hub.site("north"))

    def __getitem__(self, name):
        site, _, id = name.rpartition("/")
        return Kit.read((FleetFolder(self.hub.site(site)) if site else self.hub).kit(id))

    def holder(self, name, **claims):
        return vouched(self[name], **claims)

    def holders(self, *names):
        return [self.holder(name) for name in names]


def vouched(kit, **claims):
    key = hashlib.sha256(kit.id.encode()).hexdigest()
    return vouch(kit, Holder(**{"role": kit.role, "id": kit.id, "key": key} | claims))


def by_hand(key, chain, role, id, site=None):
    """A holder with a proof as the protocol describes it, made without `vouch`."""
    statement = f"fedbus key holder 1\npumps\n{role}\n{id}\n{'f' * 64}".encode()
    private = serialization.load_pem_private_key(key.encode(), None)
    signature = private.sign(statement, ec.ECDSA(hashes.SHA256()))
    proof = json.dumps({"chain": chain, "signature": signature.hex()}).encode()
    return VouchedHolder(role=role, id=id, key="f" * 64, site=site, proof=proof)


def minted(authority, links, role, id, site=None):
    """A holder whose certificate `authority` has signed for a new key."""
    key = new_key()
    own = authority.issue(f"{id}@{role}", public_key(key), time.time(), time.time() + DAY).pem
    return by_hand(key, [own, *links], role, id, site)


def signer(folder):
    return Authority((folder / "key.pem").read_text(), (folder / "cert.pem").read_text())


def links(site, through=None):
    """From a site's authority to the hub's, through its bridge or through another kit."""
    kit = signer(through or site.bridge)
    return [kit.countersign(site.authority), kit.certificate]


def changed(holder, **fields):
    return holder.model_copy(update=fields)


def refusal(kit, holders, revoked=None):
    """Why the device refuses, or None."""
    try:
        check_holders(kit, revoked or {}, holders)
    except DeviceError as error:
        assert error.kind == "unknown_holder"
        return str(error)
    return None


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    return Kits(tmp_path_factory.mktemp("fleet"))


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Another fleet, with the same names throughout."""
    return Kits(tmp_path_factory.mktemp("other"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("names", [("s1", "s2", "c1"), ("north/north-2", "south/south-1", "c1")])
def test_every_device_accepts_holders_at_the_hub_and_one_from_each_site(kits, device, names):
    holders = kits.holders(*names)
    assert refusal(kits[device], holders) is None
    assert [holder.site for holder in holders] == [n.rpartition("/")[0] or None for n in names]


def test_proofs_that_are_made_by_hand_are_accepted(kits):
    at_hub = minted(kits.hub.authority, [], "server", "s9")
    at_site = minted(kits.north.authority, links(kits.north), "server", "north-8", "north")
    for holder in at_hub, at_site:
        assert refusal(kits["d1"], [holder, *kits.holders("s2", "c1")]) is None


def test_an_expired_certificate_still_vouches(tmp_path):
    kits = Kits(tmp_path, days=1e-9)
    own = x509.load_pem_x509_certificate(kits["s1"].certificate().read_bytes())
    assert own.not_valid_after_utc.timestamp() < time.time()
    assert refusal(kits["d1"], kits.holders("s1", "north/north-1", "c1")) is None


FORGERIES = {
    "no proof": lambda k, _: changed(k.holder("s1"), proof=b""),
    "another authority": lambda _, other: other.holder("s1"),
    "another authority's site": lambda _, other: other.holder("north/north-1"),
    "another authority, in the chain": lambda _, other: minted(
        other.hub.authority, [other.hub.authority.certificate], "server", "s1"
    ),
    "another fleet's name": lambda k, _: vouched(changed(k["s1"], fleet="fans")),
    "a device's certificate": lambda k, _: k.holder("d1", role="server"),
    "an operator's certificate": lambda k, _: k.holder("me", role="server"),
    "an enrolment kit's certificate": lambda k, _: k.holder("enrolment", role="server"),
    "a site's device": lambda k, _: k.holder("north/north.d1", role="server", id="north-1"),
    "another id": lambda k, _: k.holder("s1", id="s3"),
    "another role": lambda k, _: k.holder("s1", role="coordinator"),
    "a swapped key": lambda k, _: changed(k.holder("s1"), key="0" * 64),
    "a certificate without its key": lambda k, _: by_hand(
        new_key(), [k["s1"].certificate().read_text()], "server", "s1"
    ),
    "a member that signs a certificate": lambda k, _: minted(
        s3 := signer(k.hub.kit("s3")), [s3.certificate], "server", "s1"
    ),
    "a device in the place of a bridge": lambda k, _: minted(
        k.north.authority, links(k.north, k.hub.kit("d1")), "server", "d1-1", "d1"
    ),
    "a site's authority alone": lambda k, _: minted(k.north.authority, [], "server", "s1"),
    "a site's server that signs a certificate": lambda k, _: minted(
        own := signer(k.north.kit("north-1")),
        [own.certificate, *links(k.north)],
        "server",
        "north-2",
        "north",
    ),
    "a site's server that hides its site": lambda k, _: changed(
        k.holder("north/north-1"), site=None
    ),
    "a hub's server that claims a site": lambda k, _: changed(k.holder("s1"), site="north"),
    "a site that signs for the hub's server": lambda k, _: minted(
        k.north.authority, links(k.north), "server", "s1", "north"
    ),
    "a site that signs for a coordinator": lambda k, _: minted(
        k.north.authority, links(k.north), "coordinator", "north-1", "north"
    ),
    "a site that signs for another site": lambda k, _: minted(
        k.north.authority, links(k.north), "server", "south-1", "south"
    ),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_holder_is_refused(kits, others, forgery):
    forged, (first, second) = FORGERIES[forgery](kits, others), kits.holders("s2", "c1")
    assert NOT_VOUCHED in refusal(kits["d1"], [forged, first, second])
    assert NOT_VOUCHED in refusal(kits["north/enrolment"], [first, second, forged])


def test_holders_must_be_three_members_with_three_keys(kits):
    s1, s2, s3, c1 = kits.holders("s1", "s2", "s3", "c1")
    again, same_key = kits.holder("s1", key="0" * 64), kits.holder("s3", key=s1.key)
    for holders in [], [s1, s2], [s1, s2, s3, c1], [s1, s2, c1, c1], [s1, s2, again]:
        assert "not 3 members" in refusal(kits["d1"], holders)
    assert "with a key each" in refusal(kits["d1"], [s1, s2, same_key])


@pytest.mark.parametrize("device", DEVICES)
def test_two_holders_at_one_site_are_refused(kits, device):
    holders = kits.holders("north/north-1", "c1", "north/north-2")
    assert "at one site" in refusal(kits[device], holders)


@pytest.mark.parametrize(
    ("names", "key"),
    [
        ([], ec.generate_private_key(ec.SECP256R1())),
        (["north-1@server", "x"], ec.generate_private_key(ec.SECP256R1())),
        (["north-1@server"], ed25519.Ed25519PrivateKey.generate()),
    ],
)
def test_a_strange_certificate_from_a_site_is_refused(kits, names, key):
    authority = kits.north.authority
    own = x509.load_pem_x509_certificate(authority.certificate.encode())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name) for name in names])
    dates = own.not_valid_before_utc, own.not_valid_after_utc
    signed = x509.CertificateBuilder(own.subject, subject, key.public_key(), 1, *dates).sign(
        serialization.load_pem_private_key(authority.key.encode(), None), hashes.SHA256()
    )
    chain = [signed.public_bytes(serialization.Encoding.PEM).decode(), *links(kits.north)]
    forged = by_hand(new_key(), chain, "server", "north-1", "north")
    assert NOT_VOUCHED in refusal(kits["d1"], [forged, *kits.holders("s2", "c1")])


@pytest.mark.parametrize(
    "proof",
    [
        b"\xff\x00",
        b"null",
        b"[" * 8000,
        b'{"chain": [], "signature": "00"}',
        b'{"chain": ["x"], "signature": "00"}',
        b'{"chain": ["\\ud800"], "signature": "00"}',
        b'{"chain": ["x"], "signature": "0"}',
    ],
    ids=lambda proof: repr(proof[:40]),
)
def test_a_malformed_proof_is_refused(kits, proof):
    s1, *rest = kits.holders("s1", "s2", "c1")
    assert NOT_VOUCHED in refusal(kits["d1"], [changed(s1, proof=proof), *rest])


@pytest.mark.filterwarnings("ignore")  # `cryptography` warns of some damage
@settings(max_examples=200, derandomize=True, deadline=None)
@given(link=st.integers(0, 2), place=st.integers(0, 250), flip=st.integers(1, 255))
def test_a_certificate_with_a_changed_byte_is_refused(kits, link, place, flip):
    holder, *rest = kits.holders("north/north-1", "s2", "c1")
    proof = json.loads(holder.proof)
    begin, *body, end = proof["chain"][link].splitlines()
    raw = bytearray(base64.b64decode("".join(body)))
    raw[place] ^= flip
    proof["chain"][link] = f"{begin}\n{base64.encodebytes(raw).decode()}{end}\n"
    damaged = changed(holder, proof=json.dumps(proof).encode())
    assert NOT_VOUCHED in refusal(kits["d1"], [damaged, *rest])


@pytest.mark.parametrize("fault", ["missing", "cut short", "another site's", "another fleet's"])
def test_a_sites_kits_need_its_hub_pem_which_serving_writes(kits, others, tmp_path, fault):
    site = shutil.copytree(kits.north.path, tmp_path / "north")
    server, device = (Kit.read(site / "kits" / id) for id in ("north-1", "enrolment"))
    wrong = {
        "cut short": (site / "hub.pem").read_text()[:-100],
        "another site's": (kits.hub.site("south") / "hub.pem").read_text(),
        "another fleet's": (others.north.path / "hub.pem").read_text(),
    }
    for file in list(site.rglob("hub.pem")):
        file.unlink() if fault == "missing" else file.write_text(wrong[fault])
    with capture_logs() as logs:
        assert vouched(server) is None
    assert "Copy it into the kit" in logs[0]["cause"]
    assert "Copy it into the kit" in refusal(device, others.holders("s1", "s2", "c1"))

    FleetFolder(site).configure()
    for kit in server, device:
        shutil.copy(site / "hub.pem", kit.folder)
    assert refusal(device, [vouched(server), *kits.holders("s2", "c1")]) is None


def test_a_kit_with_a_damaged_key_does_not_vouch_and_says_so(kits, tmp_path):
    kit = Kit.read(shutil.copytree(kits["s1"].folder, tmp_path / "kit"))
    kit.key.write_text(kit.key.read_text()[:100])
    with capture_logs() as logs:
        assert vouched(kit) is None
    assert "key.pem is damaged" in logs[0]["cause"]


def test_kits_that_went_through_windows_vouch_and_check(kits, tmp_path):
    def through_windows(name):
        folder = shutil.copytree(kits[name].folder, tmp_path / name)
        for file in folder.iterdir():
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
        return Kit.read(folder)

    holders = [vouched(through_windows(name)) for name in ("s1", "north/north-1", "c1")]
    assert [refusal(through_windows(name), holders) for name in DEVICES] == [None] * 4


@pytest.mark.parametrize("release", RELEASES)
def test_the_hub_kits_of_an_earlier_release_vouch_and_check(release, tmp_path):
    unpack(release, "secure", tmp_path)
    kits = {folder.name: Kit.read(folder) for folder in (tmp_path / "fleet/kits").iterdir()}
    holders = [vouched(kits[name]) for name in ("server-1", "server-2", "coordinator-1")]
    assert [refusal(kits[name], holders) for name in ("batch", "pump-3")] == [None, None]


def test_importing_the_module_does_not_load_cryptography():
    code = "import sys, fedbus.fleet.vouching; print('cryptography' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("site", "kit", "named"),
    [
        ("hub", "s1", "server s1"),
        ("hub", "c1", "coordinator c1"),
        ("north", "north/north-1", "server north-1"),
        ("hub", "bridge", "server north-1"),
        ("hub", "s2", None),
        ("south", "north/north-1", None),  # a site speaks for its own servers only
        ("north", "s1", None),
    ],
)
def test_a_revoked_holder_is_neither_accepted_nor_chosen(kits, site, kit, named):
    folder = kits.north.bridge if kit == "bridge" else kits[kit].folder
    revoked = {site: {key_digest(public_key((folder / "key.pem").read_text()))}}
    holders = kits.holders("s1", "north/north-1", "c1", "s3")
    for device in DEVICES:
        said = refusal(kits[device], holders[:3], revoked)
        assert f"{named} has been revoked" in said if named else said is None

    members = SimpleNamespace(holder_reports=lambda: [SimpleNamespace(vouched=h) for h in holders])
    chosen = choose_holders(members, partial(is_revoked, kits["c1"], revoked))
    assert list(chosen) == [holder for holder in holders if holder.name != named][:3]
