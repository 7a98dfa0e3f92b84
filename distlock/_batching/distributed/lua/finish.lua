-- Removes items, and sends their replies. ARGV: pairs of an item id and its reply, or "" for none.

for index = 3, #ARGV, 2 do
  local item_id, reply = ARGV[index], ARGV[index + 1]
  remove_item(item_id)
  if reply ~= '' and item_id ~= id then send_message(item_id, reply) end
end
if count == 0 then
  call('DEL', key)
else
  while head < tail and not call('HGET', key, format('q%.0f', head)) do head = head + 1 end
  call('HSET', key, 'head', format('%.0f', head), 'count', count)
  elect_leader(head)
end
return 1
