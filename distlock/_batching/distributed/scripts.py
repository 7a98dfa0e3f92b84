"""The Lua scripts of the queue in Redis."""

from distlock._redis.commands import Script, read_lua

JOIN = Script(read_lua(__package__, "queue", "join"))
FORM_BATCH = Script(read_lua(__package__, "queue", "form_batch"))
FINISH = Script(read_lua(__package__, "queue", "finish"))

#: Placeholder fence tokens: for an item that no leader has read, and for a requeued item.
NEW, REQUEUED = b"0", b"-1"
