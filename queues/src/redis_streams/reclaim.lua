-- Claims the entries of dead workers, and parked ones that are due. Returns the next cursor, and
-- {id, fields, deliveries, strikes, saved payload} for each entry, or {id} for one that is lost.
local room, cursor, field, suspect = tonumber(ARGV[4]), ARGV[5], ARGV[6], tonumber(ARGV[7])
local claimed = {}

-- Adds a trimmed entry again, from the copy that was made when it was parked or renewed.
local function restore(id, payload)
  local copy = redis.call('HGET', progress, id .. ':fields')
  if copy or payload then
    local fields = copy and cmsgpack.unpack(copy) or {field, payload}
    for at = 1, #fields, 2 do
      if payload and fields[at] == field then fields[at + 1] = payload end
    end
    if not by_name(fields)['tower-drain-v1-id'] then
      table.insert(fields, 'tower-drain-v1-id')
      table.insert(fields, id)
    end
    redis.call('XADD', stream, '*', unpack(fields))
  else
    table.insert(claimed, {id})
  end
  redis.call('XACK', stream, group, id)
  forget(id)
end

local function claim(pending)
  local id, owner, deliveries = pending[1], pending[2], pending[4] + 1
  local payload, due, strikes = unpack(redis.call('HMGET', progress, id, id .. ':due', id .. ':strikes'))
  if (tonumber(due) or 0) > now then
    if owner == waiting then redis.call('ZADD', schedule, due, id) end
    return
  end
  local entry = redis.call('XRANGE', stream, id, id)[1]
  if not entry then return restore(id, payload) end
  strikes = tonumber(strikes) or 0
  if owner ~= waiting and strikes < suspect then
    strikes = strikes + 1
    redis.call('HSET', progress, id .. ':strikes', strikes)
  end
  redis.call('XCLAIM', stream, group, consumer, 0, id, 'RETRYCOUNT', deliveries, 'JUSTID')
  redis.call('HDEL', progress, id .. ':due')
  table.insert(claimed, {id, entry[2], deliveries, strikes, payload or nil})
end

-- This fails with NOGROUP if the stream is gone, where XINFO has no code of its own.
redis.call('XPENDING', stream, group, '-', '+', 1)
local parked = 0
for _, row in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local owner = by_name(row)
  -- A worker is judged by the lease in its own name. One of version 0.1 has none there, and by
  -- default renews every ten seconds.
  local its_lease = tonumber(owner.name:match('%-(%d+)ms$')) or math.max(lease, 15000)
  if owner.name == waiting then
    parked = owner.pending
  elseif owner.pending > 0 and #claimed < room then
    local left = room - #claimed
    for _, pending in ipairs(redis.call('XPENDING', stream, group, 'IDLE', its_lease, '-', '+', left, owner.name)) do
      claim(pending)
    end
  elseif owner.pending == 0 and owner.idle > its_lease and owner.name ~= consumer then
    -- Redis never forgets the consumer of a dead worker by itself. Ours may have gained entries
    -- since the list was read, and they would be deleted with it.
    redis.call('XGROUP', 'DELCONSUMER', stream, group, owner.name)
  end
end

-- Entries that version 0.1 parked are not in the schedule. Each call looks at the next few, or at
-- many if the counts show that some are missing.
local stride = parked > redis.call('ZCARD', schedule) and 2000 or 8
local seen = redis.call('XPENDING', stream, group, cursor, '+', stride, waiting)
for _, pending in ipairs(seen) do
  local due = redis.call('HGET', progress, pending[1] .. ':due')
  redis.call('ZADD', schedule, 'LT', due or 0, pending[1])
end
cursor = #seen == stride and '(' .. seen[stride][1] or '-'

for _, id in ipairs(redis.call('ZRANGEBYSCORE', schedule, '-inf', now, 'LIMIT', 0, room - #claimed)) do
  redis.call('ZREM', schedule, id)
  local pending = redis.call('XPENDING', stream, group, id, id, 1)[1]
  if not pending then
    forget(id)
  elseif pending[2] == waiting then
    claim(pending)
  end
end
return {cursor, claimed}
