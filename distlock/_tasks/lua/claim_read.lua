-- The prefix of the scripts that update a claim. Times are in milliseconds.
--
-- 0.1.0 replaces `token` without updating newer fields, so `details_of` stores the token that those
-- fields describe. A claim without details is trusted until it expires.

local key, token = KEYS[1], ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local fields = redis.call('HMGET', key,
  'token', 'task_id', 'state', 'details_of', 'trusted_until', 'copies', 'arrived', 'channel', 'server')
local owner_token, owner_id, state, details_of, trusted_until, copies, arrived, channel, server =
  fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7], fields[8], fields[9]
local has_details = owner_token and details_of == owner_token

local function set_trust_period(milliseconds)
  redis.call('HSET', key, 'trusted_until', string.format('%.0f', now + milliseconds))
end

