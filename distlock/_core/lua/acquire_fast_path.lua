-- Handles the two most common cases without the cost of initializing state.lua. A test verifies that
-- the writes equal those of acquire.lua, which handles every other case.

local tombstone = stored[2] and match(stored[2], '^[DL] (%d+)')
if not stored[2] or (tombstone and tombstone + 0 < ARGV[2] + 0) then
  local process = match(id, '^[^:]*')

  -- The lock is free, and the request is exclusive with no min_hold.
  local last_fence, sweep_at, expiry = 0, nil, '0'
  if stored[1] then
    last_fence, sweep_at, expiry = match(stored[1], '^(%d+) 0 %d %d+ 0 0 0 (%d+) (%d+)')
  end
  local lease = last_fence and match(ARGV[3], '^1 (%d+) 0 ')
  if lease and now > last_fence + 0 and (not sweep_at or now < sweep_at + 0) then
    local lease_end = format('%.0f', now + lease)
    local extends_key = expiry + 0 < now + lease + RETENTION
    if extends_key then expiry = format('%.0f', now + lease + 2 * RETENTION) end
    call('HSET', key,
      'state', now_text .. ' 1 1 ' .. lease_end .. ' 0 0 0 ' .. (sweep_at or format('%.0f', now + RETENTION))
        .. ' ' .. expiry .. ' ' .. id,
      id, 'H ' .. ARGV[2] .. ' ' .. now_text .. ' ' .. lease_end .. ' ' .. now_text .. ' ' .. ARGV[3],
      's' .. process, ARGV[5])
    if extends_key then call('PEXPIREAT', key, string.sub(expiry, 1, -4)) end
    return stored[1] and now or -now
  end

  -- The lock is held exclusively, and the caller joins the queue.
  local before, due, waiting, head, tail, after, sweep_at =
    match(stored[1] or '', '^(%d+ 1 1 (%d+)) (%d+) (%d+) (%d+) ((%d+) .*)')
  if before and ARGV[4] == '-1' and now < due + 0 and now < sweep_at - RETENTION + MAX_AGE then
    call('HSET', key,
      'state', format('%s %.0f %s %.0f %s', before, waiting + 1, head, tail + 1, after),
      id, 'W ' .. ARGV[2] .. ' ' .. now_text .. ' ' .. now_text .. ' ' .. tail .. ' ' .. ARGV[3],
      'q' .. tail, id,
      's' .. process, ARGV[5],
      'p' .. process, now_text)
    return {0, now, due - now, tail + 0, 1}
  end
end
