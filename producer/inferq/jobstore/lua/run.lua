-- Changes a run. Apart from 'start' and 'stop', a step counts only if its attempt is the run's present one.
local key = RUN .. a.run

if a.step == 'start' then
  withdraw(a.run)
  call('DEL', key, FINISHED .. a.run)
  call('HSET', key, 'state', 'running', 'started_at', now_text, unpack(a.fields))
  call('ZADD', RUNS, now, a.run)
  call('ZADD', ACTIVE, now + a.patience, a.run)
  call('ZADD', STAGED, now + a.seconds, a.run)
  return 1
end

if a.step == 'stop' and not a.attempt then return end_run(a.run, a.state, a.seconds) end
if call('HGET', key, 'attempt') ~= a.attempt or not call('ZSCORE', ACTIVE, a.run) then return 0 end

if a.step == 'stop' then
  if a.fields then call('HSET', key, unpack(a.fields)) end
  return end_run(a.run, a.state, a.seconds)
elseif a.step == 'attend' then
  call('ZADD', ACTIVE, 'GT', now + a.patience, a.run)
elseif a.step == 'add' then
  -- Parts come in order, so a repeat after a lost answer is known by its number.
  if tonumber(call('HGET', key, 'parts') or 0) > a.part then return 1 end
  -- A shard's message is small, so even a full Redis takes enough of them to keep the workers busy.
  if fill() > 1 and call('SCARD', PARTS .. a.attempt) > 4 * call('ZCARD', WORKERS) then
    note_run(a.attempt, 'Redis is full, so the run is queued a little at a time. `inferq jobs purge` makes room.', 5)
    return -1
  end
  call('HSET', key, 'parts', a.part + 1, 'rows', a.rows)
  call('SADD', PARTS .. a.attempt, a.part)
  enqueue('LPUSH', call('HGET', key, 'pool'), a.message)
elseif a.step == 'planned' then
  call('HSET', key, 'closing', a.message, 'rows', a.rows, 'planned', 1)
  if a.alone then call('ZADD', ACTIVE, '+inf', a.run) end
  close_run_if_done(a.run)
elseif a.step == 'saved' then
  if part_is_open(a.attempt .. '/' .. a.part) then call('HSET', key, 'saved:' .. a.part, a.rows) end
elseif a.step == 'failing' then
  if part_is_open(a.attempt .. '/' .. a.part) then call('HSET', key, 'failing:' .. a.part, a.rows) end
elseif a.step == 'done' then
  if call('EXISTS', LEASE .. a.lease) == 0 or call('SREM', PARTS .. a.attempt, a.part) == 0 then return 0 end
  call('HDEL', key, 'saved:' .. a.part, 'failing:' .. a.part)
  for name, count in pairs(a.counts) do call('HINCRBY', key, name, count) end
  call('RPUSH', FINISHED .. a.run, a.part)
  close_run_if_done(a.run)
end
return 1
