-- ARGV: copy number, TTL in milliseconds, and '1' if the message has copies.
-- Returns the number of the copy that reached a worker first.

local first = redis.call('HGET', KEYS[1], 'first')
if first or ARGV[3] == '1' then
  redis.call('HSET', KEYS[1], 'first', first or ARGV[1])
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return (first or ARGV[1]) + 0
