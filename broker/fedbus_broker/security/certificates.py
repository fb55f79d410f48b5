"""ECDSA keys and signatures, and X.509 certificates. Keys and certificates are PEM text.

`cryptography` takes much of a device's memory, so an agent imports this module only on need.
"""

import hashlib
import ipaddress
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

DAY = 86400.0
AUTHORITY_SECONDS = 30 * 365 * DAY
EPOCH = 0.0  # where the clock of a device without a battery starts

PEM = serialization.Encoding.PEM
ECDSA = ec.ECDSA(hashes.SHA256())
# What `cryptography` raises for a key, a request or a certificate that it cannot read. Version 47
# raises KeyError for a name in an unknown encoding.
MALFORMED = (ValueError, TypeError, KeyError, UnsupportedAlgorithm, x509.InvalidVersion)


class Issued(NamedTuple):
    """A certificate that has just been signed."""

    pem: str
    serial: str  # hexadecimal


class Subject(NamedTuple):
    """What a member's certificate says."""

    user: str
    login: str
    public_key: str
    serial: str
    expires: float


def new_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    plain = serialization.NoEncryption()
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, plain).decode()


def public_key(key: str) -> str:
    return _public_text(_private(key).public_key())


def key_digest(public: str) -> str:
    return hashlib.sha256(public.encode()).hexdigest()


def signing_request(key: str) -> str:
    builder = x509.CertificateSigningRequestBuilder().subject_name(_name("device"))
    return builder.sign(_private(key), hashes.SHA256()).public_bytes(PEM).decode()


def requested_key(request: str) -> str | None:
    """The public key, if the sender proves that it holds the private one. All else is ignored."""
    try:
        parsed = x509.load_pem_x509_csr(request.encode())
        key, proven = parsed.public_key(), parsed.is_signature_valid
    except MALFORMED:
        return None
    if proven and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
        return _public_text(key)
    return None


def sign(key: str, message: bytes) -> bytes:
    return _private(key).sign(message, ECDSA)


def secret_of(key: str) -> bytes:
    """A private key's secret number, which is the same however its file was saved."""
    return _private(key).private_numbers().private_value.to_bytes(32)


def is_signed(public: str, message: bytes, signature: bytes) -> bool:
    try:
        _public(public).verify(signature, message, ECDSA)
    except InvalidSignature:
        return False
    return True


def split_chain(text: str) -> list[str]:
    """Each certificate in the text. The list is empty if any is damaged."""
    try:
        chain = x509.load_pem_x509_certificates(text.encode())
    except MALFORMED:
        return []
    return [certificate.public_bytes(PEM).decode() for certificate in chain]


def read_certificate(certificate: str, issuer: str) -> Subject | None:
    """What a certificate says, or None unless the key in the certificate `issuer` signed it.

    Dates are not checked, nor whether `issuer` is an authority: the caller decides whom it trusts.
    """
    try:
        parsed = x509.load_pem_x509_certificate(certificate.encode())
        parsed.verify_directly_issued_by(x509.load_pem_x509_certificate(issuer.encode()))
        names = {name.oid: str(name.value) for name in parsed.subject}
        login, key = names[NameOID.COMMON_NAME], parsed.public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return None
        return Subject(
            user=names.get(NameOID.USER_ID, login),
            login=login,
            public_key=_public_text(key),
            serial=f"{parsed.serial_number:x}",
            expires=parsed.not_valid_after_utc.timestamp(),
        )
    except (*MALFORMED, InvalidSignature):
        return None


def read_chain(chain: Sequence[str]) -> list[Subject] | None:
    """What each certificate but the last says, or None unless each is signed by the next."""
    subjects = []
    for certificate, issuer in pairwise(chain):
        if (subject := read_certificate(certificate, issuer)) is None:
            return None
        subjects.append(subject)
    return subjects


class Authority:
    """A fleet's certificate authority: signs certificates and revocation lists.

    Times are Unix seconds.
    """

    def __init__(self, key: str, certificate: str) -> None:
        self.key, self.certificate = key, certificate
        self._key = _private(key)
        own = x509.load_pem_x509_certificate(certificate.encode())
        self._name = own.subject
        self._begins = own.not_valid_before_utc
        self.expires = own.not_valid_after_utc.timestamp()

    @classmethod
    def create(cls, title: str, now: float) -> Self:
        key = new_key()
        private, name = _private(key), _name(title[:64])
        certificate = (
            _builder(name, name, private.public_key(), EPOCH, now + AUTHORITY_SECONDS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(authority=True), critical=True)
            .sign(private, hashes.SHA256())
        )
        return cls(key, certificate.public_bytes(PEM).decode())

    def issue(
        self,
        user: str,
        public: str,
        begins: float,
        ends: float,
        hosts: Sequence[str] = (),
        login: str | None = None,
    ) -> Issued:
        """Signs a broker's certificate if `hosts` are given, and otherwise a client's.

        Each is valid for that use only, so a client cannot pose as the broker, or the reverse.
        `login` is the common name, where that is not `user`.
        """
        key = _public(public)
        expires = int(min(ends, self.expires))
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            _builder(_name(login or user, user), self._name, key, begins, expires)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .add_extension(issuer, critical=False)
        )
        if hosts:
            names = x509.SubjectAlternativeName(map(_host, dict.fromkeys(hosts)))
            builder = builder.add_extension(names, critical=False)
        signed = builder.sign(self._key, hashes.SHA256())
        return Issued(signed.public_bytes(PEM).decode(), f"{signed.serial_number:x}")

    def countersign(self, other: "Authority") -> str:
        """Certifies another authority's name and key, so that a chain can lead from it to this."""
        (name,) = other._name
        return self.issue(str(name.value), public_key(other.key), EPOCH, other.expires).pem

    def revocation_list(self, serials: Iterable[str]) -> str:
        """The list is valid as long as the authority: an expired one would lock everyone out."""
        entry = x509.RevokedCertificateBuilder().revocation_date(self._begins)
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self._name,
            last_update=self._begins,
            next_update=_time(self.expires),
            revoked_certificates=[entry.serial_number(int(s, 16)).build() for s in serials],
        )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM).decode()


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, start: float, end: float
) -> x509.CertificateBuilder:
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, subject, key, serial, _time(start), _time(end))
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _usage(authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _private(key: str) -> ec.EllipticCurvePrivateKey:
    private = serialization.load_pem_private_key(key.encode(), None)
    assert isinstance(private, ec.EllipticCurvePrivateKey)
    return private


def _public(key: str) -> ec.EllipticCurvePublicKey:
    public = serialization.load_pem_public_key(key.encode())
    assert isinstance(public, ec.EllipticCurvePublicKey)
    return public


def _public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def _name(common: str, user: str | None = None) -> x509.Name:
    names = [x509.NameAttribute(NameOID.COMMON_NAME, common)]
    if user and user != common:
        names.append(x509.NameAttribute(NameOID.USER_ID, user))
    return x509.Name(names)


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
