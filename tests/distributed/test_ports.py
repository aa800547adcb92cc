import socket

import pytest
from distributed import launching


def test_a_port_is_given_once_and_can_still_be_bound(monkeypatch):
    port = launching.free_port()
    monkeypatch.setattr(launching, "_PORTS", [port])
    with pytest.raises(OSError, match="no free port"):
        launching.free_port()
    socket.create_server(("127.0.0.1", port)).close()
