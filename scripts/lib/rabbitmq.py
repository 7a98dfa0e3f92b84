"""A temporary RabbitMQ server on loopback, for `scripts/matrix`."""

import signal

from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port


class RabbitMQServer(Child):
    """A temporary RabbitMQ server, which requires `rabbitmq-server` and `epmd` on PATH."""

    def __init__(self) -> None:
        self.port, epmd_port = find_free_port(), find_free_port()
        # Start epmd explicitly: Erlang would start an epmd daemon that outlives the server.
        self._epmd = Child(["epmd", "-address", HOST, "-port", str(epmd_port)])
        super().__init__(["rabbitmq-server"], ready="completed with", stop_signal=signal.SIGKILL)
        config = self.directory / "rabbitmq.conf"
        config.write_text(
            f"listeners.tcp.1 = {HOST}:{self.port}\n"
            f"distribution.listener.interface = {HOST}\n"
            "disk_free_limit.absolute = 1MB\n"
        )
        self._options["env"] |= {
            "HOME": str(self.directory),
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false",
            "RABBITMQ_NODENAME": "tests@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONFIG_FILE": str(config),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "plugins"),
        }

    def get_url(self) -> str:
        return f"amqp://guest:guest@{HOST}:{self.port}//"

    def start(self) -> None:
        self._cleanup.enter_context(self._epmd)
        super().start()
