"""The pub/sub subscription through which Redis detects that this process is alive.

After a process's subscription ends, any waiter may shorten the process's leases to `GRACE_PERIOD`,
until a renewal. So a lease is valid for `GRACE_PERIOD` after its last renewal, and after each
pong on a subscription that has been continuous since that renewal.
"""

import math

from distlock._redis.commands import pack_bulk_strings

#: Seconds to which a waiter may shorten a lease. Must equal `GRACE` in presence.lua.
GRACE_PERIOD = 2.0
#: The server id of a subscription that Redis cannot detect. Its leases are never shortened.
NO_SERVER = b"-"


class Presence:
    """One subscription, known to be active from `since` to `verified_at` (monotonic times)."""

    def __init__(self, server: bytes, since: float) -> None:
        self.server, self.packed, self.since = server, pack_bulk_strings(server), since
        self.verified_at = math.inf if server == NO_SERVER else since


#: The presence until the first subscription attempt completes.
UNKNOWN = Presence(NO_SERVER, math.inf)
