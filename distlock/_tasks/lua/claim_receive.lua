-- Records that a worker has received the message. ARGV: token, trust period in milliseconds.
-- Returns the number of copies sent, or -1 if the claim has another token or no details.

if owner_token ~= token or not has_details then return -1 end
if state == 'queued' then
  redis.call('HSET', key, 'arrived', '1')
  set_trust_period(ARGV[2])
end
return (copies or 0) + 0
