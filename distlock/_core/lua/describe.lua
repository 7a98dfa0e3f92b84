-- Returns Redis's time and a lock's hash values atomically. state.lua defines their format.

return {redis.call('TIME'), redis.call('HVALS', KEYS[1])}
