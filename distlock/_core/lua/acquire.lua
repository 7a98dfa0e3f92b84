-- ARGV: id, serial, spec, max_queue, the id of the server that verified the caller's subscription.
-- `max_queue` is the longest queue to join: -1 for any, and 0 to leave the queue unless granted.
-- Replies:
--   granted   the fence, negated if the lock had no holder within RETENTION
--   busy      {has_dead_holder, a holder's description}
--   waiting   {has_dead_holder, request time, microseconds to the next expiry, position, newly queued},
--             followed, for a repeated request, by a holder's description and microseconds held
--   takeover  the description of a holder whose lease has just expired; the caller must resend

local serial, spec, max_queue = ARGV[2] + 0, ARGV[3], ARGV[4] + 0
local limit, lease, min_hold = parse_spec(spec)
local phase, stored_serial, since, _, number = refresh_state(true)

local function get_description(holder_spec)
  return match(holder_spec, '^%d+ %d+ %d+ %d+ (.*)') or ''
end

local function describe_holder()
  local state, _, granted, _, _, holder_spec = parse_entry(call('HGET', key, newest))
  if not state or state == 'W' then return '', 0 end
  return get_description(holder_spec), (state == 'H' or state == 'K') and now - granted or 0
end

local function create_busy_reply(...)
  save_state(...)
  return {has_dead_holder, (describe_holder())}
end

if expired_spec then
  save_state()
  return get_description(expired_spec)
end

if stored_serial > serial or (stored_serial == serial and (phase == 'D' or phase == 'L')) then
  return create_busy_reply() -- this request arrived after the attempt's release
elseif stored_serial < serial then
  if phase and phase ~= 'D' and phase ~= 'L' then
    -- The id's previous attempt has ended, but a failover lost its release.
    call('HDEL', key, id)
    remove_entry(phase, number)
    advance_queue()
  end
  phase = nil
else
  bypass_oom_check() -- an attempt that is already queued must progress even at maxmemory
end

if not phase and waiting == 0 and can_admit(limit) then
  add_holder(id, limit)
  phase = 'R'
end
if phase == 'R' then
  phase, since, number = 'H', now, allocate_fence()
end
if phase == 'H' then
  record_server(ARGV[5])
  save_state(id, create_hold_entry(serial, since, number, lease, min_hold, spec))
  return stored[1] and number or -number
end

if phase == 'W' and max_queue ~= 0 then
  record_server(ARGV[5])
  save_state(id, format_entry('W', serial, since, now, number, spec))
  return {has_dead_holder, now, due - now, number, 0, describe_holder()}
elseif max_queue >= 0 and waiting >= max_queue then
  remove_entry(phase, number)
  advance_queue() -- readers may have been waiting behind this writer
  -- The tombstone prevents a delayed duplicate of this request from acquiring the lock.
  return create_busy_reply(id, format_entry('D', serial, 0, now, 0, ''))
end

record_server(ARGV[5])
record_activity()
local position = tail
tail, waiting = tail + 1, waiting + 1
save_state(id, format_entry('W', serial, now, now, position, spec), format('q%.0f', position), id)
return {has_dead_holder, now, due - now, position, 1}
