-- The start of every script but those that acknowledge and that check.
local stream, progress, schedule, dead = unpack(KEYS)
local group, consumer, lease = ARGV[1], ARGV[2], tonumber(ARGV[3])
-- This consumer owns the entries that were handed back, or that wait for a retry.
local waiting = 'tower-drain-v1-waiting'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- A server that is out of memory lets a script write only if its first write is a deletion. Workers
-- must go on then, since finishing jobs is what frees the memory.
redis.call('HDEL', progress, '')

local function forget(id)
  redis.call('HDEL', progress, id, id .. ':due', id .. ':strikes', id .. ':fields')
  redis.call('ZREM', schedule, id)
end

-- Turns a reply of alternating names and values into a table.
local function by_name(row)
  local values = {}
  for at = 1, #row, 2 do values[row[at]] = row[at + 1] end
  return values
end

