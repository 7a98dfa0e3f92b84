-- Detects dead processes. A live process subscribes to a channel, and records the id of the server
-- that verified the subscription. After a restart or a failover the server id differs, so a missing
-- subscriber proves nothing. pcall is needed because an ACL or a proxy may refuse INFO or PUBSUB.

local GRACE = 2000000

local function get_server_id()
  local info = redis.pcall('INFO', 'server')
  return type(info) == 'string' and string.match(info, 'run_id:(%x%x%x%x%x%x%x%x%x%x%x%x)')
end

local function count_subscribers(channel)
  return redis.pcall('PUBSUB', 'NUMSUB', channel)[2]
end

local function is_process_dead(channel, server)
  return server and server ~= '-' and count_subscribers(channel) == 0 and get_server_id() == server
end
