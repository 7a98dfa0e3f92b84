import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral port range, so that no client socket can bind a stopped server's port. The
# Cluster bus port, 10,000 higher, is also below that range.
PORTS = range(12_000, 22_000)

_allocated_ports: set[int] = set()


def find_free_port() -> int:
    """Return an unbound loopback port that this process has not allocated before."""
    # Use SystemRandom: with the global generator, runs with the same seed would pick the same
    # ports.
    for port in random.SystemRandom().sample(PORTS, 200):
        if port in _allocated_ports:
            continue
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        _allocated_ports.add(port)
        return port
    raise OSError(f"No free port between {PORTS.start} and {PORTS.stop}.")
