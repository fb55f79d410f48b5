"""The registrar's decisions, and the two state machines that talk to it, without a network."""

import contextlib
import shutil
import subprocess
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from structlog.testing import capture_logs

from fedbus.daemon.identity import new_id
from fedbus.fleet.enrolment import Applicant, Application, Renewal, Renewer
from fedbus.fleet.folder import FleetFolder
from fedbus.fleet.registrar import EnrolmentPolicy, Registrar
from fedbus_broker.security.certificates import DAY, new_key, signing_request
from fedbus_core.errors import FedbusError
from fedbus_core.machine.machine import Publish, Work
from fedbus_core.protocol.topics import Topics
from tests.fleet.secure import new_fleet

IMAGE = "image.7@enrolment"


@pytest.fixture
def hub(tmp_path):
    folder = new_fleet(tmp_path / "fleet", days=100)
    folder.add("enrolment", "image", places=2, days=10)
    return folder


def ask(hub, user, question, days=0):
    """Each time a new registrar, as after a restart."""
    return EnrolmentPolicy(FleetFolder(hub.path, lambda: time.time() + days * DAY))(user, question)


def application(id, key=None):
    return Application(ticket="t", id=id, request=signing_request(key or new_key()))


def parsed(pem):
    return x509.load_pem_x509_certificate(pem.encode())


def test_a_repeat_gets_the_same_certificate_and_uses_up_no_place(hub):
    key = new_key()
    first = ask(hub, IMAGE, application("a", key)).certificate
    assert ask(hub, IMAGE, application("b")).certificate
    assert "all the devices" in ask(hub, IMAGE, application("c")).refused
    assert ask(hub, "image@enrolment", application("a", key)).certificate == first


def test_an_enrolment_kit_expires(hub):
    assert ask(hub, IMAGE, application("a"), days=9.9).certificate
    assert "expired" in ask(hub, IMAGE, application("b"), days=10.1).refused


@pytest.mark.parametrize("id", ["a", "A", "s1", "me", "image", "gone", "s1@server"])
def test_a_name_that_is_taken_or_of_another_role_is_refused(hub, id):
    key = new_key()
    ask(hub, IMAGE, application("a"))
    ask(hub, IMAGE, application("gone", key))
    hub.revoke(["gone"])
    with pytest.raises(ValueError) if "@" in id else contextlib.nullcontext():
        assert "taken" in ask(hub, IMAGE, application(id, key)).refused


def test_what_a_request_asks_for_is_ignored(hub):
    request = (
        x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string("CN=s1@server"))
        .add_extension(x509.BasicConstraints(True, None), True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
        .sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    got = parsed(ask(hub, IMAGE, Application(ticket="t", id="a", request=request)).certificate)
    extensions = {type(extension.value): extension.value for extension in got.extensions}
    assert got.subject.rfc4514_string() == "CN=a"
    assert not extensions[x509.BasicConstraints].ca
    assert list(extensions[x509.ExtendedKeyUsage]) == [x509.ExtendedKeyUsageOID.CLIENT_AUTH]
    assert x509.SubjectAlternativeName not in extensions
    assert ask(hub, IMAGE, Application(ticket="t", id="b", request="rubbish")).refused


def test_only_a_live_enrolment_kit_enrols_and_it_cannot_renew(hub):
    renewal = Renewal(certificate=ask(hub, IMAGE, application("a")).certificate)
    assert [ask(hub, user, application("b")) for user in ("a", "s1@server", "image")] == [None] * 3
    assert [ask(hub, user, renewal) for user in (IMAGE, "s1", "b")] == [None] * 3
    hub.revoke(["image"])
    assert ask(hub, IMAGE, application("b")) is None


def test_revocation_covers_every_certificate_that_a_member_has_had(hub):
    old = ask(hub, IMAGE, application("a")).certificate
    assert ask(hub, "a", Renewal(certificate=old), days=49).certificate is None
    new = ask(hub, "a", Renewal(certificate=old), days=51).certificate
    assert parsed(new).public_key() == parsed(old).public_key()
    assert (parsed(new).not_valid_after_utc - parsed(old).not_valid_after_utc).days == 51
    hub.revoke(["a"])
    revoked = x509.load_pem_x509_crl((hub.broker / "revoked.pem").read_bytes())
    assert {r.serial_number for r in revoked} == {parsed(pem).serial_number for pem in (old, new)}
    assert ask(hub, "a", Renewal(certificate=new), days=120) is None


def test_a_device_that_enrolled_after_the_backup_renews_and_can_be_revoked(hub, tmp_path):
    restored = FleetFolder(shutil.copytree(hub.path, tmp_path / "backup"))
    old = ask(hub, IMAGE, application("a")).certificate
    foreign = (new_fleet(tmp_path / "other").add("device", "a") / "cert.pem").read_text()
    assert [ask(restored, "a", Renewal(certificate=c)) for c in (foreign, "rubbish")] == [None] * 2

    assert ask(restored, "a", Renewal(certificate=old), days=49).certificate is None
    assert "taken" in ask(restored, IMAGE, application("a")).refused
    new = ask(restored, "a", Renewal(certificate=old), days=51).certificate
    assert parsed(new).public_key() == parsed(old).public_key()
    restored.revoke(["a"])
    revoked = x509.load_pem_x509_crl((restored.broker / "revoked.pem").read_bytes())
    assert {r.serial_number for r in revoked} == {parsed(pem).serial_number for pem in (old, new)}


def test_no_name_can_be_given_out_on_two_brokers_of_a_fleet(hub):
    site, kit = FleetFolder(hub.add_site("north", ("localhost",), 1)), "enrolment@enrolment"
    for name in ("North-2", "north.pump"):
        assert "kept for the site north" in ask(hub, IMAGE, application(name)).refused
    for name in ("north-2", "pump", "south.pump"):
        assert f"Use north.{name}." in ask(site, kit, application(name)).refused
    assert ask(site, kit, application(new_id("north"))).certificate
    assert ask(hub, IMAGE, application("south.pump")).certificate
    with pytest.raises(FedbusError, match=r"'south\.pump' is taken"):
        hub.add_site("south", ("localhost",), 1)
    assert len(new_id("n" * 48)) <= 64


def test_a_device_that_boots_in_1970_can_check_the_broker(hub):
    check = ["openssl", "verify", "-attime", "10", "-CAfile", hub.kit("image") / "ca.pem"]
    assert subprocess.run([*check, hub.broker / "cert.pem"]).returncode == 0


def converse(hub, member, days):
    """Every other message from each side is lost, and the rest arrive twice."""
    began = time.time()
    registrar = Registrar(
        Topics(), EnrolmentPolicy(FleetFolder(hub.path, lambda: began + member.now))
    )
    sent = {member: 0, registrar: 0}
    member.on_connect()
    while not member.stopped and member.deadline < days * DAY:
        member.now = member.deadline
        member.on_timer()
        while machine := next((m for m in sent if m.effects), None):
            effect, other = machine.effects.pop(0), member if machine is registrar else registrar
            if isinstance(effect, Work):
                effect.done(effect.run())
            elif isinstance(effect, Publish):
                sent[machine] += 1
                for _ in range(0 if sent[machine] % 2 else 2):
                    other.on_message(effect.topic, effect.payload, False)


def test_enrolment_and_renewal_outlast_lost_and_repeated_messages(hub):
    applicant, renewed = Applicant(Topics(), IMAGE, "a", signing_request(new_key())), []
    converse(hub, applicant, days=1)
    converse(hub, Renewer(Topics(), "a", applicant.answer.certificate, renewed.append), days=110)
    left = [(parsed(pem).not_valid_after_utc.timestamp() - time.time()) / DAY for pem in {*renewed}]
    assert sorted(left) == pytest.approx([150, 200], abs=0.1)
    with hub.members_db() as db:
        assert db.find("image").places == 1


def test_a_daemon_that_the_fleet_folder_never_answers_says_so_once():
    renewer = Renewer(Topics(), "a", "its certificate", print)
    renewer.on_connect()
    with capture_logs() as logged:
        while renewer.deadline < DAY:
            assert not logged or renewer.now > 20  # `fleet serve` may be restarting
            renewer.now = renewer.deadline
            renewer.on_timer()
    assert ["restored backup" in line["cause"] for line in logged] == [True]
