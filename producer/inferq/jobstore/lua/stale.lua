-- The staging folders whose job or run is gone. Each is offered again in a minute, unless it is struck off.
local stale = {}
for _, id in ipairs(call('ZRANGEBYSCORE', STAGED, '-inf', now, 'LIMIT', 0, 200)) do
  local left = math.max(call('TTL', RECORD .. id), call('TTL', RUN .. id))
  if left == -2 then stale[#stale + 1] = id end
  call('ZADD', STAGED, now + (left >= 0 and left + 1 or 60), id)
end
return stale
