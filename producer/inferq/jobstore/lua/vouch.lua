-- Speaks for a worker process: with `seconds` its leases go on, and without they end by `fate`.
local prefix = a.worker .. '/'
local leases = call('ZRANGE', LEASES, 0, -1)
for index = #leases, 1, -1 do
  local lease = leases[index]
  if string.sub(lease, 1, #prefix) == prefix then
    if a.seconds then call('ZADD', LEASES, now + a.seconds, lease) else release(lease, a.fate) end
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
