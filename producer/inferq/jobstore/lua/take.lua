-- Pops a message, leases it and marks its jobs running, in one step: a kill at any instant loses nothing.
-- Answers {more waiting, time, pool, message, open jobs, part}, or only the first of these if nothing was taken.
local function pop_shard(pool)
  local attempt = call('RPOP', TURNS .. pool)
  if not attempt then return end
  local message = call('RPOP', SHARDS .. attempt)
  if call('EXISTS', SHARDS .. attempt) == 1 then call('LPUSH', TURNS .. pool, attempt) end
  return message
end

local message, from
for _, pool in ipairs(a.pools) do
  if a.jobs and not message then message, from = call('RPOP', QUEUE .. pool), pool end
end
for _, pool in ipairs(a.pools) do
  if a.shards and not message then message, from = pop_shard(pool), pool end
end

-- This worker may have used up a ring that another one needs.
local more = 0
for _, pool in ipairs(a.pools) do
  for class, list in pairs({jobs = QUEUE, shards = TURNS}) do
    local bell = class .. ':' .. pool
    if call('EXISTS', list .. pool) == 0 then
      call('DEL', BELL .. bell)
    else
      if a[class] then more = 1 end
      if call('EXISTS', BELL .. bell) == 0 then ring(bell) end
    end
  end
end
if not message then return {more} end

local head = '{"status":"STARTED","result":null,"traceback":null,"started_at":' .. now_text .. ',' .. a.worker
local jobs = table.concat(mark(header(message, 'jobs'), head), ' ')
call('HSET', LEASE .. a.lease, 'message', message, 'pool', from, 'jobs', jobs)
call('ZADD', LEASES, now + a.seconds, a.lease)
return {more, now_text, from, message, jobs, header(message, 'part')}
