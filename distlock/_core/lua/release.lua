-- ARGV: id, serial, whether to retain the lock for the rest of its min_hold.
-- Ends an attempt in any phase. Returns 1 if its entry still existed, and otherwise get_loss_code().

local serial = ARGV[2] + 0
bypass_oom_check()
local phase, stored_serial, since, _, number, spec = refresh_state()

if stored_serial > serial or (stored_serial == serial and (phase == 'D' or phase == 'L')) then
  save_state()
  return stored_serial == serial and phase == 'D' and 1 or get_loss_code(serial)
end

remove_entry(phase, number)
local was_held = stored_serial == serial
if was_held and phase == 'H' and ARGV[3] == '1' then
  local _, _, min_hold = parse_spec(spec)
  if since + min_hold > now then
    held, newest = held + 1, format('kept:%.0f', number)
    call('HSET', key, newest, format_entry('K', serial, since, track_expiry(since + min_hold), number, spec))
  end
end
if waiting > 0 then
  record_activity()
  advance_queue()
end
save_state(id, format_entry(was_held and 'D' or 'L', serial, 0, now, 0, ''))
return was_held and 1 or get_loss_code(serial)
