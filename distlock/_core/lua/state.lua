-- The state machine of one lock, shared by every lock script.
--
-- A lock is one hash, so that Redis evicts, migrates or loses it atomically:
--
--   state         fence held mode due waiting head tail sweep_at expiry newest
--   q<position>   the id that waits at this position
--   p<process>    when this process last joined the queue or released
--   s<process>    the server that verified this process's subscription, or -
--   <id>          phase serial since time number spec
--   forced:<id>   a tombstone of the attempt that force_release.lua ended
--
-- An id ("<process>:<n>") is used by one attempt at a time, and serials increase, so a duplicated or
-- reordered request always finds its attempt's outcome. D and L entries are tombstones.
--
--   phase         since     time           number
--   W  waiting    arrival   last request   position
--   R  reserved   arrival   expiry
--   H  held       grant     expiry         fence
--   K  kept       grant     expiry         fence      released before its min_hold
--   D  done                 release
--   L  lost                 release
--
-- A spec is "limit lease min_hold grant_window holder", where limit is 0 for a shared lock.
-- Times are microseconds on Redis's clock. `..` would round them to 14 digits, and %d is too
-- short on some servers: use %.0f.
--
-- Invariants: `held` counts R, H and K, and none of them expires before `due`. `waiting` counts W.
-- Once advance_queue() has run, the head of the queue cannot be admitted.

local RESERVATION = 1000000
local EXCLUSIVE, COUNTED = 1, 2

local fence, held, mode, due, waiting, head, tail, sweep_at, expiry, newest =
  0, 0, 0, 0, 0, 0, 0, now + RETENTION, 0, '-'
if stored[1] then
  fence, held, mode, due, waiting, head, tail, sweep_at, expiry, newest =
    match(stored[1], '^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (.+)')
  fence, held, mode, due, waiting = fence + 0, held + 0, mode + 0, due + 0, waiting + 0
  head, tail, sweep_at, expiry = head + 0, tail + 0, sweep_at + 0, expiry + 0
end
local latest = now -- the key's expiry must be later than this time
local has_dead_holder = 0 -- 1 once sweep_entries() has found a holder whose process is dead
local expired_spec -- the spec of another attempt's hold that was deleted because its lease expired

local function parse_entry(record)
  if not record then return nil, 0 end
  local phase, serial, since, time, number, spec = match(record, '^(.) (%d+) (%d+) (%d+) (%d+) (.*)')
  return phase, serial + 0, since + 0, time + 0, number + 0, spec
end

local function format_entry(phase, serial, since, time, number, spec)
  return format('%s %.0f %.0f %.0f %.0f ', phase, serial, since, time, number) .. spec
end

local function parse_spec(spec)
  local limit, lease, min_hold, grant_window = match(spec, '^(%d+) (%d+) (%d+) (%d+)')
  return limit + 0, lease + 0, min_hold + 0, grant_window + 0
end

local function get_process(attempt_id)
  return match(attempt_id, '^[^:]*')
end

local function get_channel(attempt_id, kind)
  return match(key, '^(.-):lock:') .. (kind or ':wake:') .. get_process(attempt_id)
end

local function can_admit(limit)
  if held == 0 then return true end
  return math.min(limit, COUNTED) == mode and (limit == 0 or held < limit)
end

local function add_holder(attempt_id, limit)
  held, mode, newest = held + 1, math.min(limit, COUNTED), attempt_id
end

local function track_expiry(time)
  if held == 1 or time < due then due = time end
  if time > latest then latest = time end
  return time
end

local function create_hold_entry(serial, since, number, lease, min_hold, spec)
  return format_entry('H', serial, since, track_expiry(math.max(now + lease, since + min_hold)), number, spec)
end

local function allocate_fence()
  fence = math.max(now, fence + 1)
  return fence
end

-- Removes an entry from `held` or `waiting`. The caller overwrites or deletes its field.
local function remove_entry(phase, position)
  if phase == 'W' then
    call('HDEL', key, format('q%.0f', position))
    waiting = waiting - 1
  elseif phase == 'H' or phase == 'R' or phase == 'K' then
    held = held - 1
  end
end

-- Deletes expired entries, and shortens the leases of dead processes to GRACE, within which a live
-- process can still renew. This reads the whole hash, so it runs only when due.
local function sweep_entries()
  local fields, servers, entries = call('HGETALL', key), {}, {}
  due, sweep_at = now + RETENTION, now + RETENTION
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    if string.find(field, ':', 1, true) then
      entries[field] = value
    elseif string.sub(field, 1, 1) == 's' and field ~= 'state' then
      servers[string.sub(field, 2)] = value
    elseif string.sub(field, 1, 1) == 'p' and value + MAX_AGE < now then
      call('HDEL', key, field)
    end
  end

  local dead, unresponsive, requested_at, waiters = {}, {}, {}, {}
  for field, value in pairs(entries) do
    local process, phase, serial, since, time, number, spec = get_process(field), parse_entry(value)
    if phase ~= 'D' and phase ~= 'L' and dead[process] == nil then
      dead[process] = is_process_dead(get_channel(field, ':alive:'), servers[process]) or false
    end
    if phase == 'W' then
      waiters[field], requested_at[process] = number, math.max(requested_at[process] or 0, time)
    elseif phase == 'D' or phase == 'L' then
      if time + RETENTION < now then call('HDEL', key, field) end
    elseif time <= now then
      call('HDEL', key, field)
      remove_entry(phase)
      if phase == 'R' then unresponsive[process] = true end
      if phase == 'H' and field ~= id then expired_spec = spec end
    else
      if phase == 'H' and dead[process] then
        local _, _, min_hold = parse_spec(spec)
        time, has_dead_holder = math.min(time, math.max(now + GRACE, since + min_hold)), 1
        call('HSET', key, field, format_entry(phase, serial, since, time, number, spec))
      end
      due = math.min(due, time)
    end
  end

  -- Delete all waiters of a process that missed a reservation, or that is dead and no longer polls,
  -- so that each of those waiters does not delay the queue by one RESERVATION.
  for field, position in pairs(waiters) do
    local process = get_process(field)
    if unresponsive[process] or (dead[process] and requested_at[process] + GRACE <= now) then
      call('HDEL', key, field)
      remove_entry('W', position)
    end
  end
  for process in pairs(servers) do
    if dead[process] == nil then call('HDEL', key, 's' .. process) end
  end
end

-- Returns whether the waiter's process is subscribed and recently active, as a full lease requires.
local function is_responsive(waiter, channel)
  local active_at = call('HGET', key, 'p' .. get_process(waiter))
  return active_at and now - active_at < MAX_AGE and redis.pcall('PUBSUB', 'NUMSUB', channel)[2] == 1
end

-- Grants or reserves the lock for waiters in queue order, until one cannot be admitted.
local function advance_queue()
  while waiting > 0 and (held == 0 or mode ~= EXCLUSIVE) do
    local waiter = call('HGET', key, format('q%.0f', head))
    if waiter then
      local _, serial, since, requested_at, position, spec = parse_entry(call('HGET', key, waiter))
      local limit, lease, min_hold, grant_window = parse_spec(spec)
      if not can_admit(limit) then return end
      remove_entry('W', position)
      add_holder(waiter, limit)
      local channel, granted, record = get_channel(waiter), 0, nil
      if now - requested_at < grant_window and is_responsive(waiter, channel) then
        granted = allocate_fence()
        record = create_hold_entry(serial, now, granted, lease, min_hold, spec)
      else
        record = format_entry('R', serial, since, track_expiry(now + RESERVATION), 0, spec)
      end
      call('HSET', key, waiter, record)
      -- pcall: an ACL may forbid publishing, and a failed script is not rolled back.
      redis.pcall('PUBLISH', channel, format('%.0f %.0f %.0f', serial, requested_at, granted))
    end
    head = head + 1
  end
end

-- Sweeps the lock if due, and returns the caller's entry. With `checks_holders`, a sweep is due once
-- the previous sweep is older than MAX_AGE.
local function refresh_state(checks_holders)
  local current = held == 0 or (now < due and not (checks_holders and now >= sweep_at - RETENTION + MAX_AGE))
  if now < sweep_at and current then return parse_entry(stored[2]) end
  sweep_entries()
  advance_queue()
  return parse_entry(call('HGET', key, id))
end

-- Returns the reply for a lost attempt: -1 if force_release.lua ended it, and otherwise 0.
local function get_loss_code(serial)
  local _, forced_serial = parse_entry(call('HGET', key, 'forced:' .. id))
  return forced_serial == serial and -1 or 0
end

local function record_server(server)
  call('HSET', key, 's' .. get_process(id), server)
end

local function record_activity()
  call('HSET', key, 'p' .. get_process(id), format('%.0f', now))
end

-- At maxmemory, Redis refuses HSET unless the script has already written, but it allows HDEL.
local function bypass_oom_check()
  call('HDEL', key, '')
end

local function save_state(...)
  if waiting == 0 then head, tail = 0, 0 end
  local shortens_key = held + waiting == 0 and expiry > now + 6 * RETENTION
  local resets_expiry = expiry < latest + RETENTION or shortens_key
  if resets_expiry then expiry = latest + 2 * RETENTION end
  call('HSET', key, 'state', format('%.0f %.0f %.0f %.0f %.0f %.0f %.0f %.0f %.0f %s',
    fence, held, mode, due, waiting, head, tail, sweep_at, expiry, newest), ...)
  if resets_expiry then call('PEXPIREAT', key, format('%.0f', math.floor(expiry / 1000))) end
end
