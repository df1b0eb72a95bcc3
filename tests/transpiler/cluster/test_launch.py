import socket

import pytest

from transpiler.cluster.launch import rank_environments


def test_the_masters_port_is_kept_for_rank_zero():
    host, port = rank_environments(2, {})[0]["PADDLE_MASTER"].split(":")
    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind((host, int(port)))
    socket.create_server((host, int(port))).close()
