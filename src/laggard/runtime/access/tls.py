"""TLS for servers and clients. A renewed certificate is taken up without a restart."""

import re
import ssl
from functools import partial
from typing import NamedTuple

from laggard.errors import LaggardError
from laggard.runtime.access.watched import Watched, read_text
from laggard.runtime.config.settings import Settings

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----", re.ASCII)


class Identity(NamedTuple):
    context: ssl.SSLContext
    chain: bytes  # PEM, for gRPC.
    key: bytes


def server_identity(settings: Settings) -> Watched[Identity] | None:
    """None without TLS."""
    cert, key = settings.tls_cert, settings.tls_key
    if not (cert or key):
        return None
    if not (cert and key):
        raise LaggardError("TLS needs a certificate and its key; give both --tls-cert and --tls-key")
    identity = Watched(partial(_identity, cert, key), cert, key)
    identity.get()
    return identity


def client_context(authority: str, own_cert: str = "") -> Watched[ssl.SSLContext]:
    """`own_cert` is for the collector on this host, whose certificate seldom names the address that it is called at."""
    return Watched(partial(_trusting, authority, own_cert), authority, own_cert)


def _identity(cert: str, key: str) -> Identity:
    def no_password() -> bytes:  # OpenSSL would ask on the terminal.
        raise LaggardError(f"--tls-key {key} has a passphrase; remove it with `openssl pkey`")

    chain, secret = _certificates(cert, "--tls-cert"), read_text(key, "--tls-key")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, no_password)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise LaggardError(
                f"--tls-key {key} is not the key of the first certificate in {cert}; give a matching pair"
            ) from None
        if reason:
            raise LaggardError(f"--tls-cert {cert} is refused by OpenSSL ({reason}); have it issued anew") from None
        raise LaggardError(f"--tls-key {key} holds no private key; give a PEM file with BEGIN PRIVATE KEY") from None
    return Identity(context, "\n".join([*chain, ""]).encode(), secret.encode())


def _trusting(authority: str, own_cert: str) -> ssl.SSLContext:
    trusted = _certificates(authority, "--tls-ca") if authority else []
    trusted += _certificates(own_cert, "--tls-cert")[:1] if own_cert else []
    context = ssl.create_default_context(cadata="\n".join(trusted) or None)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # What is trusted need not be a root.
    context.check_hostname = not own_cert
    return context


def _certificates(path: str, flag: str) -> list[str]:
    found = _CERTIFICATE.findall(read_text(path, flag))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="\n".join(found))
    except (ValueError, ssl.SSLError):
        raise LaggardError(f"{flag} {path} holds no certificate; give a PEM file with BEGIN CERTIFICATE") from None
    return found
