-- Handles the two most common cases, as acquire_fast_path.lua does. In both, the caller holds the
-- lock exclusively, and min_hold does not apply.

if ARGV[3] == '0' and stored[2] and match(stored[2], '^H (%d+)') == ARGV[2] then
  local fence, due, waiting, head, tail, sweep_at, expiry =
    match(stored[1], '^(%d+) 1 1 (%d+) (%d+) (%d+) (%d+) (%d+) (%d+)')
  local done = 'D ' .. ARGV[2] .. ' 0 ' .. now_text .. ' 0 '
  local current = fence and now < due + 0 and now < sweep_at + 0

  -- The queue is empty. At maxmemory this HSET fails, and release.lua handles the request.
  if current and waiting == '0' and expiry - now <= 6 * RETENTION then
    local state = fence .. ' 0 1 ' .. due .. ' 0 0 0 ' .. sweep_at .. ' ' .. expiry .. ' ' .. id
    if type(redis.pcall('HSET', key, 'state', state, id, done)) == 'number' then return 1 end
  end

  -- The first waiter is also exclusive with no min_hold, and can be granted the lock by message.
  local waiter = current and now > fence + 0 and call('HGET', key, 'q' .. head)
  if waiter then
    local process = match(waiter, '^[^:]*')
    local channel = match(key, '^(.-):lock:') .. ':wake:' .. process
    local values = call('HMGET', key, waiter, 'p' .. process)
    local serial, requested_at, spec, lease, grant_window =
      match(values[1], '^W (%d+) %d+ (%d+) %d+ (1 (%d+) 0 (%d+) .*)')
    if serial and now - requested_at < grant_window + 0 and values[2] and now - values[2] < MAX_AGE
        and now + lease + RETENTION <= expiry + 0
        and redis.pcall('PUBSUB', 'NUMSUB', channel)[2] == 1 then
      local lease_end = format('%.0f', now + lease)
      local queue = waiting == '1' and '0 0 0' or format('%.0f %.0f %s', waiting - 1, head + 1, tail)
      call('HDEL', key, 'q' .. head)
      call('HSET', key,
        'state', format('%s 1 1 %s %s %s %s %s', now_text, lease_end, queue, sweep_at, expiry, waiter),
        waiter, 'H ' .. serial .. ' ' .. now_text .. ' ' .. lease_end .. ' ' .. now_text .. ' ' .. spec,
        id, done,
        'p' .. match(id, '^[^:]*'), now_text)
      redis.pcall('PUBLISH', channel, serial .. ' ' .. requested_at .. ' ' .. now_text)
      return 1
    end
  end
end
