-- Ends writes to keys and jobs, notes why others wait, then ends leases. A worker that has lost its lease changes nothing.
for _, write in ipairs(a.writes) do call('HDEL', WRITERS .. write[1], write[2]) end
local held = {}
for _, ending in ipairs(a.endings) do
  held[ending.lease] = held[ending.lease] or call('EXISTS', LEASE .. ending.lease)
  if held[ending.lease] == 0 then ending.ids = {} end
end
local counts = close(a.endings, a.seconds)
for _, wait in ipairs(a.waits) do
  if call('EXISTS', LEASE .. wait.lease) == 1 then
    mark(table.concat(wait.ids, ' '), QUEUED_HEAD .. ',"note":' .. cjson.encode(wait.note))
  end
end
for _, lease in ipairs(a.leases) do
  local pool = a.idle and call('HGET', LEASE .. lease, 'pool')
  release(lease)
  if pool then call('SET', IDLE .. pool, string.match(lease, '^[^/]*'), 'PX', 200) end
end
for _, lease in ipairs(a.dropped) do
  call('DEL', LEASE .. lease)
  call('ZREM', LEASES, lease)
end
for _, deferral in ipairs(a.deferrals) do release(deferral.lease, nil, deferral) end
return counts
