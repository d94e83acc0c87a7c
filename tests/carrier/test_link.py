"""A door and a bell, with the door's loop on a thread."""

import json
import queue
import selectors
import socket
import threading

import pytest

from nbexec.carrier import link
from nbexec.testing.gate import PATIENCE_S as SOON
from nbexec.testing.gate import until


class Carrier:
    """Announces, as changed, whatever a client names."""

    def __init__(self, contact, host):
        self.contact, self.is_open = contact, True
        self.door = link.Door(str(contact), selectors.PollSelector(), self.echo)
        self.door.listen(host)
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()

    def echo(self, client, message):
        self.door.announce(*message.get("jobs", ["rung"]))

    def serve(self):
        while self.is_open:
            self.door.wait(0.01)
        self.door.close()
        for client in self.door.clients:
            client.close()

    def end(self):
        self.is_open = False
        self.thread.join()

    def stranger(self):
        return socket.create_connection(tuple(json.loads(self.contact.read_text())["socket"]), SOON)


@pytest.fixture
def carrier(tmp_path, request):
    made = Carrier(tmp_path / link.CONTACT, getattr(request, "param", link.LOOPBACK))
    yield made
    made.end()


def all_that_it_says(sock):
    with sock.makefile("rb") as stream:
        return stream.read()


def with_changes(contact, **changes):
    other = contact.with_name("other.json")
    other.write_text(json.dumps({**json.loads(contact.read_text()), **changes}))
    return str(other)


@pytest.mark.parametrize("carrier", [link.LOOPBACK, None], indirect=True)
def test_hints_go_both_ways_and_the_client_hears_of_the_end(carrier):
    news, changes = queue.Queue(), queue.Queue()
    bell = link.Bell(lambda ids: ids and news.put(ids), lambda: changes.put(bell.is_connected))
    bell.connect_soon(str(carrier.contact))
    assert changes.get(timeout=SOON) is True
    bell.send({"jobs": ["a", "b"]})
    assert news.get(timeout=SOON) == ["a", "b"]
    bell.ring()
    assert news.get(timeout=SOON) == ["rung"]
    carrier.end()
    assert changes.get(timeout=SOON) is False and not carrier.contact.exists()


def test_a_client_with_another_key_is_refused(carrier):
    assert not link.Bell(print).connect(with_changes(carrier.contact, key="00" * 32))
    assert not carrier.door.clients


@pytest.mark.parametrize("said", [b'{"jobs": ["a"]}\n', bytes(64), b"\xff"])
def test_a_stranger_gets_only_a_challenge(carrier, said):
    with carrier.stranger() as sock:
        sock.sendall(said)
        assert len(all_that_it_says(sock)) == 32
    assert not carrier.door.clients and link.Bell(len).connect(str(carrier.contact))


def test_silent_strangers_keep_no_client_out_and_are_dropped_in_turn(carrier):
    silent = [carrier.stranger() for _ in range(70)]
    assert link.Bell(len).connect(str(carrier.contact))
    assert len(all_that_it_says(silent[0])) == 32
    for sock in silent:
        sock.close()


def test_a_listener_without_the_key_is_refused(carrier):
    def pose():
        with impostor.accept()[0] as sock:
            sock.sendall(bytes(32))
            proof = sock.recv(64, socket.MSG_WAITALL)[:32]
            sock.sendall(proof + b'{"changed": ["a"]}\n')

    with socket.create_server((link.LOOPBACK, 0)) as impostor:
        (thread := threading.Thread(target=pose)).start()
        assert not link.Bell(print).connect(with_changes(carrier.contact, socket=impostor.getsockname()))
        thread.join()


def test_the_loopback_address_of_another_host_is_not_tried(carrier):
    assert not link.Bell(print).connect(with_changes(carrier.contact, host="elsewhere"))


def test_a_garbled_message_costs_only_that_link(carrier):
    bell = link.Bell(len)
    assert bell.connect(str(carrier.contact))
    bell._socket.sendall(b"{{\n")
    until(lambda: not bell.is_connected, "the carrier to hang up")
    assert bell.connect(str(carrier.contact))
