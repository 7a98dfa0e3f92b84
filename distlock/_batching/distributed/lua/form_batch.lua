-- Returns a batch, whose items stay queued until they finish. ARGV: item, fence, max_size.
-- With a max_size of 0, the batch has only the caller's item.
-- Returns {whether the caller's item was appended, then id, previous fence, item for each}.

local MAX_BYTES = 8000000
local fence, max_size = ARGV[4], tonumber(ARGV[5])
local _, is_new = ensure_queued(ARGV[3], '-1')
local reply, size, byte_count, position = {is_new}, 0, 0, head

local function add_to_batch(item_id)
  local item_position, seen_at, previous_fence = read_state(item_id)
  if now - seen_at > CALLER_TIMEOUT then return remove_item(item_id) end
  local item = call('HGET', key, 'i' .. item_id)
  write_state(item_id, item_position, seen_at, fence)
  if leader == item_id then clear_leader() end
  size, byte_count = size + 1, byte_count + #item
  reply[size * 3 - 1], reply[size * 3], reply[size * 3 + 1] = item_id, previous_fence, item
end

if max_size == 0 then
  add_to_batch(id)
else
  while position < tail and size < max_size and byte_count < MAX_BYTES do
    local item_id = call('HGET', key, format('q%.0f', position))
    if item_id then add_to_batch(item_id) end
    position = position + 1
  end
  -- The next leader waits for the lock during this batch.
  elect_leader(position)
  call('HSET', key, 'count', count)
end
return reply
