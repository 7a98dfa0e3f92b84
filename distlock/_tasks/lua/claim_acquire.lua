-- ARGV: token, previous token to replace, task id, task name, state, TTL in milliseconds, and
-- the caller's channel and server as in presence.lua.
-- Returns the resulting claim: {token, task id, state, status}.

if owner_token and owner_token ~= token and owner_token ~= ARGV[2] then
  local status = 'trusted'
  if has_details and now >= trusted_until + 0 then
    if state == 'running' then
      status = not is_process_dead(channel, server) and 'trusted'
    else
      -- If `arrived` is set, the worker died before starting the task, so the claim is replaced.
      status = not arrived and (trusted_until == '0' and 'sending' or 'overdue')
    end
  end
  if status then return {owner_token, owner_id, state, status} end
end

if owner_token ~= token then redis.call('DEL', key) end
redis.call('HSET', key, 'token', token, 'task_id', ARGV[3], 'task_name', ARGV[4],
  'state', ARGV[5], 'since', clock[1], 'details_of', token, 'trusted_until', '0')
if ARGV[5] == 'running' then
  redis.call('HSET', key, 'channel', ARGV[7], 'server', ARGV[8])
  set_trust_period(GRACE / 1000)
end
redis.call('PEXPIRE', key, ARGV[6])
return {token, ARGV[3], ARGV[5], 'trusted'}
