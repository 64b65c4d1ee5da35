-- Pops messages, leases them and marks their jobs running, in one step: a kill at any instant loses nothing.
-- It takes messages until it has `a.jobs` jobs or `a.spare` seconds of work, by `a.costs`, or else one shard. Answers the
-- time, the catalog's edition and, for each message, {lease, pool, message, open jobs, part, history}.
local function pop_shard(pool)
  local attempt = call('RPOP', TURNS .. pool)
  if not attempt then return end
  local message = call('RPOP', SHARDS .. attempt)
  if call('EXISTS', SHARDS .. attempt) == 1 then call('LPUSH', TURNS .. pool, attempt) end
  return message
end

local head = '{"status":"STARTED","result":null,"traceback":null,"started_at":' .. now_text .. ',' .. a.worker
local taken, room, spare = {}, a.jobs, a.spare

local function lease(message, pool)
  local name = a.lease .. #taken
  local open, record = mark(header(message, 'jobs'), head)
  local jobs = table.concat(open, ' ')
  call('HSET', LEASE .. name, 'message', message, 'pool', pool, 'jobs', jobs)
  call('ZADD', LEASES, now + a.seconds, name)
  taken[#taken + 1] = {name, pool, message, jobs, header(message, 'part'), header(message, 'history')}
  room = room - math.max(#open, 1) - math.floor(#message / 16384)
  if record then spare = spare - #open * (a.costs[model_of(record)] or a.unknown_cost) end
end

for _, pool in ipairs(a.pools) do
  while room > 0 and (spare > 0 or #taken == 0) do
    local message = call('RPOP', QUEUE .. pool)
    if not message then break end
    lease(message, pool)
  end
end
for _, pool in ipairs(a.pools) do
  local message = a.shards and #taken == 0 and pop_shard(pool)
  if message then lease(message, pool) end
end

-- A bell rings for as long as its queue has messages, for this worker's next look or another's.
for _, pool in ipairs(a.pools) do
  for class, list in pairs({jobs = QUEUE, shards = TURNS}) do
    local bell = class .. ':' .. pool
    if call('EXISTS', list .. pool) == 0 then
      call('DEL', BELL .. bell)
    elseif call('EXISTS', BELL .. bell) == 0 then
      wake(bell)
    end
  end
end
return {now_text, #taken > 0 and call('HGET', CATALOG, EDITION) or '', taken}
