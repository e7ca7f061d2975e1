-- Moves some buried jobs back to the stream, from a cursor up to a last id, which the first call
-- chooses. Returns how many, the next cursor or nothing at the end, and the last id.
local cursor, last = ARGV[4], ARGV[5]
-- Without its group, the stream would be made again with nobody to read it.
redis.call('XPENDING', stream, group, '-', '+', 1)
if last == '' then
  -- A user who may not delete must fail before the first copy.
  redis.call('XDEL', dead, '0-0')
  local newest = redis.call('XREVRANGE', dead, '+', '-', 'COUNT', 1)[1]
  last = newest and newest[1] or '0-0'
end

local not_kept = {['tower-drain-v1-attempts'] = true, ['tower-drain-v1-error'] = true, ['tower-drain-v1-queue'] = true}
local moved, bytes = 0, 0
-- These bound how long the server is kept from its other clients.
for _ = 1, 256 do
  local entry = redis.call('XRANGE', dead, cursor, last, 'COUNT', 1)[1]
  if not entry then return {moved, false, last} end
  local id, fields, copy = entry[1], entry[2], {}
  for at = 1, #fields, 2 do
    bytes = bytes + #fields[at + 1]
    if not not_kept[fields[at]] then
      table.insert(copy, fields[at])
      table.insert(copy, fields[at + 1])
    end
  end
  -- Versions before 0.3 did not note the queue.
  local values = by_name(fields)
  if values['tower-drain-v1-error'] and (values['tower-drain-v1-queue'] or stream) == stream then
    -- The copy comes first, because a script that fails half-way is not rolled back.
    redis.call('XADD', stream, '*', unpack(copy))
    redis.call('XDEL', dead, id)
    moved = moved + 1
  end
  cursor = '(' .. id
  if bytes > 4000000 then break end
end
return {moved, cursor, last}
