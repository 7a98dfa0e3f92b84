-- Reserves a due time for a deferred task, after the last reserved time, which is the key's TTL.
-- A repeated request only wastes one slot. ARGV: slot interval and maximum delay, in milliseconds.
-- Returns the delay in milliseconds, or 0 if it would exceed the maximum.

local delay = math.max(0, redis.call('PTTL', KEYS[1])) + ARGV[1]
if delay > ARGV[2] + 0 then return 0 end
redis.call('SET', KEYS[1], '', 'PX', string.format('%d', delay))
return delay
