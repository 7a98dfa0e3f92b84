-- The start of every batch script. The queue is one hash, and ARGV[2] is the caller's item id.
-- No guarantee depends on this data: the database decides each item's outcome.

local key, channel_prefix, id, call = KEYS[1], ARGV[1], ARGV[2], redis.call
local format = string.format
-- Milliseconds.
local LEADER_TIMEOUT, CALLER_TIMEOUT, KEY_TTL = 1000, 10000, 60000
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stored = call('HMGET', key, 'head', 'tail', 'leader', 'elected_at', 'count')
local head, tail = tonumber(stored[1]) or 0, tonumber(stored[2]) or 0
local count = tonumber(stored[5]) or 0
local leader = stored[3] and now - stored[4] < LEADER_TIMEOUT and stored[3]

local function read_state(item_id)
  local state = call('HGET', key, 's' .. item_id)
  if state then return string.match(state, '(%S+) (%S+) (%S+)') end
end

local function write_state(item_id, position, seen_at, fence)
  call('HSET', key, 's' .. item_id, format('%.0f %.0f %s', position, seen_at, fence))
end

local function send_message(item_id, message)
  return call('PUBLISH', channel_prefix .. string.sub(item_id, 1, 16), item_id .. message)
end

local function set_leader(item_id)
  leader = item_id
  call('HSET', key, 'leader', item_id, 'elected_at', format('%.0f', now))
end

local function clear_leader()
  leader = false
  call('HDEL', key, 'leader', 'elected_at')
end

-- Unless there is a leader, elect the first caller at or after `start`.
local function elect_leader(start)
  if leader then return end
  for position = start, tail - 1 do
    local item_id = call('HGET', key, format('q%.0f', position))
    if item_id then
      set_leader(item_id)
      send_message(item_id, 'L')
      return
    end
  end
end

-- Append the caller's item unless it is queued. Return its fence, and whether it was appended.
local function ensure_queued(item, initial_fence)
  local position, _, fence = read_state(id)
  local is_new = not position
  if is_new then
    position, fence, tail, count = tail, initial_fence, tail + 1, count + 1
    call('HSET', key, format('q%.0f', position), id, 'i' .. id, item,
      'tail', format('%.0f', tail), 'count', count)
  end
  write_state(id, position, now, fence)
  call('PEXPIRE', key, KEY_TTL)
  return fence, is_new and 1 or 0
end

local function remove_item(item_id)
  local position = read_state(item_id)
  if not position then return end
  call('HDEL', key, 'q' .. position, 's' .. item_id, 'i' .. item_id)
  count = count - 1
  if leader == item_id then clear_leader() end
end
