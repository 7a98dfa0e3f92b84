from math import inf

from distlock._redis.commands import create_command
from distlock._redis.server import Request, Server


def test_connection_opened_during_server_close_is_closed(lock_redis):
    server, replies = Server(lock_redis.connection_pool, 0, lambda request, error: None), []
    server.close()

    server.send_batch([Request(create_command("PING"), inf, replies.append)])

    assert replies == [b"PONG"] and not server._connections
