-- ARGV: a channel unique to the caller's new connection, and optionally a channel for a test message.
-- Returns this server's id if it counts that connection as a subscriber, and otherwise '-'.

if ARGV[2] then redis.pcall('PUBLISH', ARGV[2], '0') end
return count_subscribers(ARGV[1]) == 1 and get_server_id() or '-'
