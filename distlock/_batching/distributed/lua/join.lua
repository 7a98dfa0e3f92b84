-- Queues the item, or shows that its caller is alive. ARGV: item, initial fence, max_waiters.
-- Returns {the item's fence, whether it was appended, whether its caller leads}, or {} if full.

local max_waiters = tonumber(ARGV[5])
if max_waiters >= 0 and count >= max_waiters and not read_state(id) then return {} end
local fence, is_new = ensure_queued(ARGV[3], ARGV[4])
if not leader then set_leader(id) end
return {fence, is_new, leader == id and 1 or 0}
