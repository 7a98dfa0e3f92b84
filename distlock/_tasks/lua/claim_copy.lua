-- ARGV: token. Returns the next copy number, or 0 if the message is received or replaced.

if owner_token ~= token or state ~= 'queued' or arrived then return 0 end
redis.call('HSET', key, 'trusted_until', '0', 'copies', string.format('%d', (copies or 0) + 1))
return (copies or 0) + 1
