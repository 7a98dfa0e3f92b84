-- ARGV: a process's waits as JSON, and their time to live in milliseconds.

redis.call('HSET', KEYS[1], 'waits', ARGV[1])
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
