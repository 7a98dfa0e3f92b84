-- ARGV: token, state, TTL and trust period in milliseconds, the caller's server id, and
-- optionally the task id that the broker has assigned.
-- Does nothing if the claim has another token or state.

if owner_token ~= token or state ~= ARGV[2] then return 0 end
set_trust_period(ARGV[4])
if state == 'running' then redis.call('HSET', key, 'server', ARGV[5]) end
if ARGV[6] then redis.call('HSET', key, 'task_id', ARGV[6]) end
return redis.call('PEXPIRE', key, ARGV[3])
