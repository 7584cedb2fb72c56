import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from laggard.errors import LaggardError
from laggard.runtime.access import server_identity
from laggard.runtime.client import Client, Unavailable, client_for
from laggard.runtime.config.settings import Settings
from tests.support.credentials import Credentials


def over_grpc(collector, authority):
    with grpc.secure_channel(f"127.0.0.1:{collector.grpc_port}", grpc.ssl_channel_credentials(authority)) as channel:
        call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export").future(b"", 30)
        return call.code().name


def test_both_ports_serve_tls_and_take_up_a_renewed_certificate(serve, credentials):
    collector = serve(**credentials.settings("tls_cert", "tls_key"))
    client, first = (
        Client(collector.url, settings=Settings(**credentials.settings("tls_ca"))),
        credentials.ca.read_bytes(),
    )
    assert (client.get("alerts"), over_grpc(collector, first)) == ({}, "OK")
    credentials.issue()
    assert (client.get("alerts"), over_grpc(collector, credentials.ca.read_bytes())) == ({}, "OK")
    assert over_grpc(collector, first) == "UNAVAILABLE"


def test_each_wrong_way_to_call_says_what_to_do_and_keeps_the_batch(serve, credentials):
    secure, plain = serve(**credentials.settings("tls_cert", "tls_key")), serve()
    trusting = Settings(**credentials.settings("tls_ca"))
    for url, settings, fix in [
        (secure.url, Settings(), "not trusted.*--tls-ca"),
        (f"https://localhost:{secure.port}", trusting, "mismatch.*a name that it holds"),
        (f"http://127.0.0.1:{secure.port}", trusting, "with https://"),
        (f"https://127.0.0.1:{plain.port}", trusting, "with http://"),
        (secure.url, Settings(tls_ca=str(credentials.key)), "--tls-ca .* holds no certificate"),
    ]:
        with pytest.raises(Unavailable, match=fix):
            Client(url, settings=settings).send(bytes(4 << 20))
    assert secure.taken == plain.taken == []


def test_the_parts_of_one_host_trust_its_own_certificate_and_no_other(serve, credentials, tmp_path_factory):
    credentials.issue("collector.example")
    collector = serve(**credentials.settings("tls_cert", "tls_key"))
    assert client_for(collector.settings).is_up()
    another = Credentials(tmp_path_factory.mktemp("another"))
    assert not client_for(Settings(port=collector.port, **another.settings("tls_cert"))).is_up()


def test_a_bad_pair_is_named(credentials, tmp_path, tmp_path_factory):
    cert, key, other = credentials.cert, credentials.key, Credentials(tmp_path_factory.mktemp("another"))
    for name, lock in [("ed", serialization.NoEncryption()), ("locked", serialization.BestAvailableEncryption(b"x"))]:
        secret = ed25519.Ed25519PrivateKey.generate()
        (tmp_path / name).write_bytes(
            secret.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
        )
    for pair, cause in [
        ((cert, ""), "give both"),
        (("", key), "give both"),
        ((key, cert), "holds no certificate"),
        ((cert, cert), "holds no private key"),
        ((cert, other.key), "is not the key of"),
        ((cert, tmp_path / "ed"), "is not the key of"),
        ((cert, tmp_path / "locked"), "has a passphrase"),
        ((cert, tmp_path / "missing"), "missing cannot be read"),
    ]:
        with pytest.raises(LaggardError, match=cause):
            server_identity(Settings(tls_cert=str(pair[0]), tls_key=str(pair[1])))
