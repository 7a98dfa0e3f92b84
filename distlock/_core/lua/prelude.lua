-- The start of every lock script. ARGV[1] is the caller's attempt id, which state.lua defines.

local key, id, call, format, match = KEYS[1], ARGV[1], redis.call, string.format, string.match
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]
local now_text = clock[1] .. format('%06d', clock[2])
local stored = call('HMGET', key, 'state', id)
-- Microseconds, as integer literals: Lua 5.4 would return 1e7 as a float.
local RETENTION, MAX_AGE = 10000000, 250000
