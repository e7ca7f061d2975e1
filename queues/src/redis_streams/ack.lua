-- Acknowledges entries, each given as its id and its count of deliveries. Returns 0 for each that is
-- another worker's, which XACK does not check. One that is not pending was acknowledged before.
local stream, progress, group, consumer = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local answers, ids, oldest = {}, {}, {}
-- Jobs mostly end in the order in which they came, so one call finds nearly all of a batch.
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', (#ARGV - 3) / 2, consumer)) do
  oldest[pending[1]] = pending
end
for at = 4, #ARGV, 2 do
  local id = ARGV[at]
  local pending = oldest[id] or redis.call('XPENDING', stream, group, id, id, '1')[1]
  local is_ours = not pending or (pending[2] == consumer and pending[4] == tonumber(ARGV[at + 1]))
  answers[#answers + 1] = is_ours and 1 or 0
  if is_ours then ids[#ids + 1] = id end
end
if #ids > 0 then redis.call('XACK', stream, group, unpack(ids)) end
if redis.call('EXISTS', progress) == 1 then
  for _, id in ipairs(ids) do
    redis.call('HDEL', progress, id, id .. ':due', id .. ':strikes', id .. ':fields')
  end
end
return answers
