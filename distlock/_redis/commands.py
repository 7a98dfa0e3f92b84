"""Lua scripts, and commands serialized to RESP."""

from collections.abc import Callable
from hashlib import sha1
from importlib.resources import files
from operator import methodcaller

import hiredis

pack_command: Callable[[tuple[object, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]
encode: Callable[[str], bytes] = methodcaller("encode", "utf-8", "surrogatepass")
decode: Callable[[bytes], str] = methodcaller("decode", "utf-8", "surrogatepass")

#: The routing key, the serialized request, and the called script. A command must be idempotent,
#: because it is resent after a lost reply.
Command = tuple[bytes, bytes, "Script | None"]


class Script:
    """A Lua script that accesses one key."""

    def __init__(self, source: bytes, replicate: bool = False) -> None:
        self.source = source
        self.sha = sha1(source, usedforsecurity=False).hexdigest().encode()
        #: Whether a nonzero integer reply is valid only after the replicas acknowledge the write.
        self.replicate = replicate

    def __call__(self, key: bytes, *args: object) -> Command:
        return key, pack_command((b"EVALSHA", self.sha, b"1", key, *args)), self

    def create_keyless_command(self, *args: object) -> Command:
        return b"", pack_command((b"EVALSHA", self.sha, b"0", *args)), self


def read_lua(package: str, *names: str) -> bytes:
    """Return the concatenated files `names` from `package`'s `lua/` directory."""
    return b"".join((files(package) / "lua" / f"{name}.lua").read_bytes() for name in names)


def pack_bulk_strings(*args: bytes) -> bytes:
    return b"".join([b"$%d\r\n%b\r\n" % (len(arg), arg) for arg in args])


def create_command(*args: object, key: bytes = b"") -> Command:
    """Return a plain Redis command. On a cluster, `key` selects the server."""
    return key, pack_command(args), None
