"""Our handshake against the `noiseprotocol` package, in both roles."""

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from noise.connection import NoiseConnection

from gotl_protocol.wire.noise import PROTOCOL_NAME, Initiator, Responder

PSK, PROLOGUE = bytes(range(32)), b"gotl 2"


def other(initiator):
    peer = NoiseConnection.from_name(PROTOCOL_NAME)
    (peer.set_as_initiator if initiator else peer.set_as_responder)()
    peer.set_psks(PSK)
    peer.set_prologue(PROLOGUE)
    peer.start_handshake()
    return peer


def assert_same_keys(peer, sending, receiving):
    assert peer.decrypt(AESGCM(sending).encrypt(bytes(12), b"there", None)) == b"there"
    assert AESGCM(receiving).decrypt(bytes(12), peer.encrypt(b"back"), None) == b"back"


def test_we_can_begin():
    ours, peer = Initiator(PSK, PROLOGUE, b"a" * 32, b"hello"), other(initiator=False)
    assert peer.read_message(ours.message) == b"hello"
    payload, sending, receiving = ours.finish(bytes(peer.write_message(b"welcome")))
    assert payload == b"welcome"
    assert_same_keys(peer, sending, receiving)


def test_we_can_answer():
    peer = other(initiator=True)
    ours = Responder(PSK, PROLOGUE, bytes(peer.write_message(b"hello")))
    message, sending, receiving = ours.answer(b"b" * 32, b"welcome")
    assert (ours.payload, peer.read_message(message)) == (b"hello", b"welcome")
    assert_same_keys(peer, sending, receiving)


def test_another_key_fails_and_a_forged_answer_spoils_nothing():
    ours = Initiator(PSK, PROLOGUE, b"a" * 32, b"hello")
    with pytest.raises(ValueError):
        Responder(bytes(32), PROLOGUE, ours.message)
    answer = Responder(PSK, PROLOGUE, ours.message).answer(b"b" * 32, b"welcome")[0]
    with pytest.raises(ValueError):
        ours.finish(answer[:-1] + bytes([answer[-1] ^ 1]))
    assert ours.finish(answer)[0] == b"welcome"
