"""The lock's Lua scripts, each concatenated from files in `lua/`."""

from functools import partial

from distlock._redis.commands import Script, pack_bulk_strings, read_lua

read_core_lua = partial(read_lua, __package__)
_STATE = ("presence", "state")

ACQUIRE = Script(read_core_lua("prelude", "acquire_fast_path", *_STATE, "acquire"), replicate=True)
RENEW = Script(read_core_lua("prelude", *_STATE, "renew"), replicate=True)
RELEASE = Script(read_core_lua("prelude", "release_fast_path", *_STATE, "release"))
FORCE_RELEASE = Script(read_core_lua("prelude", *_STATE, "force_release"))
CHECK_HOLDERS = Script(read_core_lua("prelude", *_STATE, "check_holders"))
VERIFY_SUBSCRIPTION = Script(read_core_lua("presence", "verify_subscription"))
DESCRIBE = Script(read_core_lua("describe"))
PUBLISH_WAITS = Script(read_core_lua("publish_waits"))

# Every lock sends ACQUIRE and RELEASE, and joining prepacked parts is faster than `pack_command`.
ACQUIRE_PREFIX = b"*9\r\n" + pack_bulk_strings(b"EVALSHA", ACQUIRE.sha, b"1")
RELEASE_PREFIX = b"*7\r\n" + pack_bulk_strings(b"EVALSHA", RELEASE.sha, b"1")
