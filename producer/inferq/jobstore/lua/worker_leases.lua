-- Speaks for a worker process: with `seconds` its leases go on, and without they end by `fate`.
local prefix, own = a.worker .. '/', {}
for _, lease in ipairs(call('ZRANGE', LEASES, 0, -1)) do
  if string.sub(lease, 1, #prefix) == prefix then own[#own + 1] = lease end
end
if a.fate then
  release_lost(own, a.fate)
else
  for index = #own, 1, -1 do
    if a.seconds then call('ZADD', LEASES, now + a.seconds, own[index]) else release(own[index]) end
  end
end
if not a.seconds and a.fate ~= 'hang' then
  call('DEL', WORKER .. a.worker)
  call('ZREM', WORKERS, a.worker)
elseif a.report then
  call('SET', WORKER .. a.worker, a.report, 'PX', math.ceil(a.seconds * 1000))
  call('ZADD', WORKERS, now + a.seconds, a.worker)
  keep_until(WORKERS, now + a.seconds)
end
return 1
