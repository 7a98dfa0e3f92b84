"""Recent lock statistics: aggregated in each process, stored in Redis, and read as reports."""
