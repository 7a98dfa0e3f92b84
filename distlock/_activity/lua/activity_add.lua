-- Adds rows to one interval's statistics. See store.py for the layout.
-- ARGV: an idempotency token, the key's TTL in milliseconds, and then for each row its field, its
-- metrics and its section's budget.

local key, call, format = KEYS[1], redis.call, string.format
local MAX_TOKENS = 256
local FIELD_OVERHEAD = 64 -- bytes that Redis uses per hash field, beyond its name and value

local seen = call('HGET', key, '#seen') or ''
if string.find(seen, ARGV[1], 1, true) then return 0 end
call('HSET', key, '#seen', string.sub(seen .. ARGV[1], -MAX_TOKENS * #ARGV[1]))
call('PEXPIRE', key, ARGV[2])

local function merge_metrics(old, new)
  local values, names = {}, {}
  for name, value in string.gmatch(old .. ' ' .. new, '(%S+) (%d+)') do
    local current = values[name]
    if not current then
      values[name], names[#names + 1] = value, name
    elseif string.find(name, '^%u') then
      values[name] = format('%.0f', math.max(current + 0, value + 0))
    else
      values[name] = format('%.0f', current + value)
    end
  end
  for i, name in ipairs(names) do names[i] = name .. ' ' .. values[name] end
  return table.concat(names, ' ')
end

local function compare_rank(a, b)
  if a.first ~= b.first then return a.first > b.first end
  return a.second > b.second
end

-- Deletes the lowest-ranked rows beyond `limit`, and returns the remaining size. Each additional
-- row of a pattern or incident kind ranks lower, so that one group cannot evict all the others.
local function trim_section(section, limit)
  local fields, rows, group_counts, size = call('HGETALL', key), {}, {}, 0
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    if string.sub(field, 1, 1) == section then
      local first, second = string.match(value, '^%S+ (%d+) %S+ (%d+)')
      local bytes = FIELD_OVERHEAD + #field + #value
      rows[#rows + 1] = {field = field, bytes = bytes, first = first + 0, second = second + 0}
    end
  end
  table.sort(rows, compare_rank)
  for _, row in ipairs(rows) do
    local group = string.match(row.field, '^[^\255]*')
    group_counts[group] = (group_counts[group] or 0) + 1
    row.first = row.first / group_counts[group] ^ 2
  end
  table.sort(rows, compare_rank)
  for _, row in ipairs(rows) do
    if size + row.bytes <= limit then size = size + row.bytes else call('HDEL', key, row.field) end
  end
  return size
end

local sizes, budgets = {}, {}
for i = 3, #ARGV, 3 do
  local field, section = ARGV[i], string.sub(ARGV[i], 1, 1)
  local old = call('HGET', key, field)
  local new = old and merge_metrics(old, ARGV[i + 1]) or ARGV[i + 1]
  call('HSET', key, field, new)
  local size = sizes[section] or call('HGET', key, '#' .. section) or 0
  sizes[section] = size + #new + (old and -#old or FIELD_OVERHEAD + #field)
  budgets[section] = ARGV[i + 2] + 0
end
for section, size in pairs(sizes) do
  -- Trim to 80% of the budget, so that the next writes need no trimming.
  if size > budgets[section] then size = trim_section(section, budgets[section] * 4 / 5) end
  call('HSET', key, '#' .. section, format('%.0f', size))
end
return 1
