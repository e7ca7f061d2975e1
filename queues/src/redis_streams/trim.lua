-- Trims the entries that every group has finished. Redis then drops only whole blocks of them, and
-- a bounded number in one call.
local function is_before(a, b)
  local a_time, a_number = a:match('(%d+)-(%d+)')
  local b_time, b_number = b:match('(%d+)-(%d+)')
  -- The parts are compared as text, because Lua's numbers cannot hold every one exactly.
  if a_time == b_time then a_time, b_time = a_number, b_number end
  return #a_time < #b_time or (#a_time == #b_time and a_time < b_time)
end

local needed
for _, row in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  local reader = by_name(row)
  local oldest = redis.call('XPENDING', stream, reader.name, '-', '+', 1)[1]
  for _, id in ipairs({reader['last-delivered-id'], oldest and oldest[1]}) do
    if not needed or is_before(id, needed) then needed = id end
  end
end
if needed then redis.call('XTRIM', stream, 'MINID', '~', needed) end
