-- Returns {task id, task name, state, since, milliseconds to live}, or {} if there is no claim.

local claim = redis.call('HMGET', KEYS[1], 'task_id', 'task_name', 'state', 'since')
if not claim[1] then return {} end
claim[5] = redis.call('PTTL', KEYS[1])
return claim
