-- Runs each command of the other scripts in a way that changes nothing, to find a right that the user
-- lacks. Returns the dead queue's type, and whether the newest entries have the payload's field.
local field, sample, trims = ARGV[4], tonumber(ARGV[5]), ARGV[6] == '1'
local stream, progress, schedule, dead = unpack(KEYS)
local group, consumer = ARGV[1], ARGV[2]
local commands = {
  -- The deletion comes first, so that a server that is out of memory allows the other writes.
  {'HDEL', progress, ''}, {'TIME'}, {'TYPE', dead}, {'EXISTS', progress},
  {'HGET', progress, ''}, {'HMGET', progress, ''}, {'HEXISTS', progress, ''},
  {'ZADD', schedule, 'XX', 0, ''}, {'ZREM', schedule, ''}, {'ZCARD', schedule},
  {'ZRANGEBYSCORE', schedule, 1, 0}, {'XRANGE', stream, '0-0', '0-0'}, {'XREVRANGE', stream, '0-0', '0-0'},
  {'XINFO', 'CONSUMERS', stream, group}, {'XACK', stream, group, '0-0'},
  {'XCLAIM', stream, group, consumer, 0, '0-0'}, {'XGROUP', 'DELCONSUMER', stream, group, consumer},
  {'XADD', stream, '0-0', '', ''}, {'XADD', dead, '0-0', '', ''},
  {'HSET', progress, '', ''}, {'HDEL', progress, ''},
}
if trims then
  table.insert(commands, {'XINFO', 'GROUPS', stream})
  table.insert(commands, {'XTRIM', stream, 'MINID', 0})
end
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  -- No entry can have that id, which Redis says only after it has checked the right.
  if type(reply) == 'table' and reply.err and not reply.err:find('greater than 0%-0') then
    return redis.error_reply(reply.err .. ', for ' .. table.concat(command, ' ', 1, math.min(#command, 2)))
  end
end

-- Entries can be large, so they are read one at a time, and only until one has the field.
local before = '+'
for seen = 0, sample do
  local entry = seen < sample and redis.call('XREVRANGE', stream, before, '-', 'COUNT', 1)[1]
  if not entry then return {redis.call('TYPE', dead).ok, seen == 0 and 1 or 0} end
  for at = 1, #entry[2], 2 do
    if entry[2][at] == field then return {redis.call('TYPE', dead).ok, 1} end
  end
  before = '(' .. entry[1]
end
