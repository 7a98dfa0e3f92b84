-- ARGV: id, serial, lease, the minimum fence that the hold must have, and the id of the server that
-- verified the caller's subscription.
-- Returns the fence, or get_loss_code() if the hold is lost.

bypass_oom_check()
local phase, stored_serial, since, _, number, spec = refresh_state()
if phase ~= 'H' or stored_serial ~= ARGV[2] + 0 then
  if stored[1] then save_state() end
  return get_loss_code(ARGV[2] + 0)
end

if number < ARGV[4] + 0 then
  fence = math.max(fence, ARGV[4] + 0)
  number = allocate_fence()
end
local _, _, min_hold = parse_spec(spec)
record_server(ARGV[5])
save_state(id, create_hold_entry(stored_serial, since, number, ARGV[3] + 0, min_hold, spec))
return number
