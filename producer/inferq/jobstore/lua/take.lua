-- Pops messages, leases them and marks their jobs running, in one step: a kill at any instant loses nothing.
-- It takes messages until it has `a.jobs` jobs or `a.spare` seconds of work, by `a.costs`, or else one shard. Besides, it
-- takes up to `a.express` seconds of what should not wait behind those. Answers the time, the catalog's edition and, for
-- each message, {lease, pool, message, open jobs, part, history, how it was taken}.
--
-- What is not taken at once moves from a pool's queue to a subqueue for each model and app. The model that has had the
-- least time goes next, for a turn of `a.turn` seconds so that its jobs still batch, and its apps alternate.
local FEW, MOST_SORTED, MOST_FOREIGN = 4, 2000, 64
local head = '{"status":"STARTED","result":null,"traceback":null,"started_at":' .. now_text .. ',' .. a.worker
local taken, room, spare, express = {}, a.jobs, a.spare, a.express

-- Answers the number of its open jobs, and the seconds for one if they are known.
local function lease(message, pool, how)
  local name = a.lease .. #taken
  local open, record = mark(header(message, 'jobs'), head, message, pool)
  local jobs = table.concat(open, ' ')
  call('HSET', LEASE .. name, 'message', message, 'pool', pool, 'jobs', jobs)
  call('ZADD', LEASES, now + a.seconds, name)
  how = is_foreign(message) and 'foreign' or how
  taken[#taken + 1] = {name, pool, message, jobs, header(message, 'part'), header(message, 'history'), how}
  return #open, record and (a.costs[owner(message)] or a.costs[model_of(record)])
end

local function has_room()
  return room > 0 and (spare > 0 or room == a.jobs)
end

local function lease_in_turn(message, pool)
  local count, cost = lease(message, pool, 'turn')
  room = room - math.max(count, 1) - math.floor(#message / 16384)
  spare = spare - count * (cost or a.unknown_cost)
  return count, cost and count * cost or math.min(count * a.unknown_cost, a.turn)
end

-- A newcomer starts behind the one whose turn it is. Ahead of it, a caller who keeps coming back would starve the rest.
local function join(shares, member, behind)
  call('ZADD', shares, 'NX', (call('ZRANGE', shares, 0, 0, 'WITHSCORES')[2] or 0) + behind, member)
end

local function sort(pool)
  for _ = 1, MOST_SORTED do
    local message = call('LINDEX', QUEUE .. pool, -1)
    if not message then return end
    local model, app = owner(message)
    local target = is_foreign(message) and FOREIGN .. pool or subqueue(pool, model, app)
    if target ~= FOREIGN .. pool and call('EXISTS', target) == 0 then
      join(SHARES .. pool, model, a.turn)
      join(SHARES .. pool .. ' ' .. model, app, 1)
      call('ZADD', NEW .. pool, now, model .. ' ' .. app)
    end
    call('LMOVE', QUEUE .. pool, target, 'RIGHT', 'LEFT')
  end
end

local function pop(pool, model, app)
  local message = call('RPOP', subqueue(pool, model, app))
  if call('EXISTS', subqueue(pool, model, app)) == 0 then
    call('ZREM', NEW .. pool, model .. ' ' .. app)
    call('ZREM', SHARES .. pool .. ' ' .. model, app)
    if call('EXISTS', SHARES .. pool .. ' ' .. model) == 0 then
      call('ZREM', SHARES .. pool, model)
      call('HDEL', USED .. pool, model)
    end
  end
  return message
end

-- A few quick jobs need no turn while others have a backlog.
local function take_express(pool)
  while express > 0 and #taken < MOST_FOREIGN do
    local name = call('ZRANGE', NEW .. pool, 0, 0)[1]
    if not name then break end
    local model, app = string.match(name, '^(%S*) (%S*)$')
    local key = subqueue(pool, model, app)
    local has_rivals = call('ZCARD', SHARES .. pool) + call('ZCARD', SHARES .. pool .. ' ' .. model) > 2
    local message = has_rivals and call('LLEN', key) <= FEW and call('LINDEX', key, -1)
    local seconds = message and select(2, string.gsub(header(message, 'jobs'), '%S+', '')) * (a.costs[model] or a.unknown_cost)
    if message and seconds <= a.turn then
      lease(pop(pool, model, app), pool, 'express')
      express = express - seconds
    else
      call('ZREM', NEW .. pool, name)
    end
  end
  while express > 0 and #taken < MOST_FOREIGN do
    local message = call('RPOP', FOREIGN .. pool)
    if not message then break end
    lease(message, pool)
  end
end

local function take_turn(pool, model)
  local apps, used = SHARES .. pool .. ' ' .. model, 0
  repeat
    local app = call('ZRANGE', apps, 0, 0)[1]
    if not app then return call('ZREM', SHARES .. pool, model) end
    local count, seconds = lease_in_turn(pop(pool, model, app) or '', pool)
    call('ZADD', apps, 'XX', 'INCR', count, app)
    used = used + seconds
  until not has_room()
  if call('EXISTS', apps) == 0 then return end
  used = tonumber(call('HINCRBYFLOAT', USED .. pool, model, used))
  if used >= a.turn then
    call('ZINCRBY', SHARES .. pool, used, model)
    call('HDEL', USED .. pool, model)
  end
end

local function pop_shard(pool)
  local attempt = call('RPOP', TURNS .. pool)
  if not attempt then return end
  local message = call('RPOP', SHARDS .. attempt)
  if call('EXISTS', SHARDS .. attempt) == 1 then call('LPUSH', TURNS .. pool, attempt) end
  return message
end

-- A bell rings for as long as it has a cause, for this worker's next look or another's.
local function ring(bell, ...)
  if call('EXISTS', ...) == 0 then
    call('DEL', BELL .. bell)
  elseif call('EXISTS', BELL .. bell) == 0 then
    wake(bell)
  end
end

for _, pool in ipairs(a.pools) do
  local waiting = call('LLEN', QUEUE .. pool)
  local is_contested = waiting > FEW or call('EXISTS', SHARES .. pool, FOREIGN .. pool) > 0
  while not is_contested and waiting > 0 and has_room() do
    lease_in_turn(call('RPOP', QUEUE .. pool), pool)
    waiting = waiting - 1
  end
  if is_contested or waiting > 0 then
    sort(pool)
    take_express(pool)
    while has_room() and call('EXISTS', SHARES .. pool) == 1 do
      take_turn(pool, call('ZRANGE', SHARES .. pool, 0, 0)[1])
    end
  end
end
for _, pool in ipairs(a.pools) do
  local message = a.shards and room == a.jobs and pop_shard(pool)
  if message then lease_in_turn(message, pool) end
  ring('jobs:' .. pool, QUEUE .. pool, SHARES .. pool)
  ring('express:' .. pool, QUEUE .. pool, NEW .. pool, FOREIGN .. pool)
  ring('shards:' .. pool, TURNS .. pool)
end
return {now_text, #taken > 0 and call('HGET', CATALOG, EDITION) or '', taken}
