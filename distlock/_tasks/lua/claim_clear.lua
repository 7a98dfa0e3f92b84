-- Deletes the claim if field ARGV[1] equals ARGV[2]. Returns 1 if deleted, otherwise 0.

if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
return redis.call('DEL', KEYS[1])
