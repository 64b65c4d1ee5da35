-- A worker's heartbeat: renews its leases, files its report, and tidies up after those who are gone.
-- Answers {whether Redis is short of memory, the leases that the worker has lost}.
local lost = {}
for _, lease in ipairs(a.leases) do
  if call('ZSCORE', LEASES, lease) then
    call('ZADD', LEASES, now + a.seconds, lease)
  else
    lost[#lost + 1] = lease
  end
end
call('SET', WORKER .. a.worker, a.report, 'PX', math.ceil(a.seconds * 1000))
call('ZADD', WORKERS, now + a.seconds, a.worker)
keep_until(WORKERS, now + a.seconds)
call('ZREMRANGEBYSCORE', WORKERS, '-inf', now)

local function overdue(key)
  return ipairs(call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, 1000))
end

-- Another worker may do what this one could not. So each leaves its own deferrals to others for a beat, and the one that
-- queues a message again is the first to be woken.
for _, name in overdue(DEFERRED) do
  if string.match(name, '^[^/]*') ~= a.worker or call('ZSCORE', DEFERRED, name) + a.seconds / 8 < now then
    local held = call('HMGET', DEFERRAL .. name, 'message', 'pool', 'push')
    call('DEL', DEFERRAL .. name)
    call('ZREM', DEFERRED, name)
    if held[1] and has_work(held[1], held[2]) then
      call('SET', IDLE .. held[2], a.worker, 'PX', 200)
      enqueue(held[3], held[2], held[1])
    end
  end
end

local function is_private(pool)
  return string.sub(pool, 1, #a.private) == a.private
end

for _, pool in ipairs(a.pools) do
  if is_private(pool) then
    call('ZADD', PRIVATE, now + 2 * a.seconds, pool)
  else
    for model, seconds in pairs(a.costs) do call('HSET', COSTS, pool .. ' ' .. model, seconds) end
    call('EXPIRE', COSTS, 30 * 86400)
  end
  -- kombu puts a task with a priority in a list of its own.
  for _, priority in ipairs({3, 6, 9}) do
    while call('RPOPLPUSH', QUEUE .. pool .. '\6\22' .. priority, QUEUE .. pool) do end
  end
end

-- After a restart of Redis every deadline has passed, though its owner may be well. Let them call in first.
if tonumber(string.match(call('INFO', 'server'), 'uptime_in_seconds:(%d+)')) > a.seconds / 2 then
  release_lost(call('ZRANGEBYSCORE', LEASES, '-inf', now), 'crash')
  for _, run in overdue(ACTIVE) do end_run(run, 'interrupted', a.record_seconds) end
  for _, pool in overdue(PRIVATE) do
    for _, key in ipairs({QUEUE .. pool, unpack(subqueues(pool))}) do
      while call('RPOPLPUSH', key, QUEUE .. a.default_pool) do end
    end
    for _, model in ipairs(call('ZRANGE', SHARES .. pool, 0, -1)) do call('DEL', SHARES .. pool .. ' ' .. model) end
    call('DEL', SHARES .. pool, USED .. pool, NEW .. pool)
    call('ZREM', PRIVATE, pool)
  end
end

for _, state in ipairs({'succeeded', 'failed', 'cancelled'}) do
  local expired = math.min(call('ZCOUNT', ENDED .. state, '-inf', now), 50000)
  if expired > 0 then call('ZREMRANGEBYRANK', ENDED .. state, 0, expired - 1) end
end
for _, pool in ipairs(call('SMEMBERS', POOLS)) do
  if call('EXISTS', QUEUE .. pool, SHARES .. pool, FOREIGN .. pool) == 0 then
    call('SREM', POOLS, pool)
  elseif is_private(pool) then
    -- Its command may have been killed before any of its workers called in.
    call('ZADD', PRIVATE, 'NX', now + 2 * a.seconds, pool)
  end
end
for _, run in ipairs(call('ZRANGE', RUNS, 0, 99)) do
  if call('EXISTS', RUN .. run) == 0 then call('ZREM', RUNS, run) end
end

-- A worker of the first release ends jobs without counting them here.
if call('EXISTS', OPEN) == 0 then call('DEL', WORK, APP_JOBS) end
-- A deleted key is remembered for as long as an older write could come: from an open job, or from a failed one's retry.
if call('EXISTS', DELETED) == 1 then
  local oldest = tonumber(call('ZRANGE', OPEN, 0, 0, 'WITHSCORES')[2] or now)
  call('ZREMRANGEBYSCORE', DELETED, '-inf', string.format('%.0f', (oldest - a.record_seconds) * 1e6))
end

return {fill() > 1 and 1 or 0, lost}
