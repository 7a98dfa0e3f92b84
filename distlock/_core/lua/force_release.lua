-- ARGV: a request id in the format of an attempt id, and the fence of the hold to release.
-- Returns 1 if this request released that hold.

if not stored[1] then return 0 end
bypass_oom_check()
local ended = refresh_state() == 'D' -- a duplicate of this request has already released the hold

local fields = call('HGETALL', key)
for i = 1, #fields, 2 do
  if string.find(fields[i], ':', 1, true) then
    local phase, serial, _, lease_end, number = parse_entry(fields[i + 1])
    if (phase == 'H' or phase == 'K') and number == ARGV[2] + 0 then
      call('HDEL', key, fields[i])
      remove_entry(phase)
      -- Not under the id, where it would refuse a waiter that has yet to learn of its grant.
      call('HSET', key, 'forced:' .. fields[i], format_entry('L', serial, 0, lease_end, 0, ''))
      redis.pcall('PUBLISH', get_channel(fields[i]), format('%.0f', serial))
      ended = true
    end
  end
end
advance_queue()
save_state(id, format_entry(ended and 'D' or 'L', 0, 0, now, 0, ''))
return ended and 1 or 0
