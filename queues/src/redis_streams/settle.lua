-- Renews, isolates, parks or buries one entry. Returns 1 if it did, and 0 if the entry is another
-- worker's, which XCLAIM does not check. It returns 2 for an entry that cannot be parked because it
-- was trimmed: only its worker has it, and must ask for it to be added again.
local verb, id, deliveries = unpack(ARGV, 4, 6)

local pending = redis.call('XPENDING', stream, group, id, id, 1)[1]
-- The count of deliveries tells two leases of the same consumer apart.
if pending and (pending[2] ~= consumer or pending[4] ~= tonumber(deliveries)) then
  -- An entry that is waiting was parked by an earlier try of this call.
  return (verb == 'park' and pending[2] == waiting) and 1 or 0
end

local entry = redis.call('XRANGE', stream, id, id)[1]
if entry and not pending then
  -- The entry is settled already, by an earlier try of this call or by another worker.
  return (verb == 'renew' or verb == 'isolate') and 0 or 1
end

-- Stores the new payload, if there is one. It also copies the entry, which a producer may trim.
local function save(payload)
  if payload then redis.call('HSET', progress, id, payload) end
  if entry and redis.call('HEXISTS', progress, id .. ':fields') == 0 then
    redis.call('HSET', progress, id .. ':fields', cmsgpack.pack(entry[2]))
  end
end

if verb == 'isolate' then
  redis.call('HSET', progress, id .. ':strikes', ARGV[7])
elseif verb == 'renew' then
  if pending then save(ARGV[7]) end
  if pending and ARGV[8] == 'clear' then redis.call('HDEL', progress, id .. ':strikes') end
  if entry then
    redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID')
  elseif pending then
    -- XCLAIM would drop a trimmed entry from the pending list, so its lease is kept here.
    redis.call('HSET', progress, id .. ':due', now + lease)
  end
elseif verb == 'park' then
  if not entry then return 2 end
  local attempts, strikes, pause, payload = unpack(ARGV, 7, 10)
  save(payload)
  redis.call('HSET', progress, id .. ':due', now + pause, id .. ':strikes', strikes)
  -- A job that is handed back keeps its place, ahead of any retries.
  redis.call('ZADD', schedule, pause == '0' and 0 or now + pause, id)
  -- A worker of version 0.1 knows no schedule, and takes an entry that has been idle for a lease.
  local idle = math.max(lease - pause, 0)
  redis.call('XCLAIM', stream, group, waiting, 0, id, 'IDLE', idle, 'RETRYCOUNT', attempts, 'JUSTID')
else
  -- The copy comes first, because a script that fails half-way is not rolled back.
  redis.call('XADD', verb == 'bury' and dead or stream, '*', unpack(ARGV, 7))
  redis.call('XACK', stream, group, id)
  forget(id)
end
return 1
