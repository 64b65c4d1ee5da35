-- Precedes every script. `a` holds the script's arguments.
local a = cmsgpack.unpack(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local now_text = string.format('%.6f', now)
local QUEUED_HEAD = '{"status":"PENDING","result":null,"traceback":null'

local function words(text)
  return string.gmatch(text, '%S+')
end

-- An inferq_ header of a message. They come first, so a large body is never searched.
local function header(message, name)
  return string.match(string.sub(message, 1, 32768), '"inferq_' .. name .. '": ?"([^"]*)"') or ''
end

local function is_open(record)
  local status = record and string.sub(record, 12, 18)
  return status == 'PENDING' or status == 'STARTED'
end

local function with_head(record, head)
  return head .. string.sub(record, (string.find(record, ',"task_id":', 1, true)))
end

-- Gives the open jobs among `ids` a new head, and returns them.
local function mark(ids, head)
  local open = {}
  for id in words(ids) do
    local record = call('GET', RECORD .. id)
    if is_open(record) then
      call('SET', RECORD .. id, with_head(record, head))
      open[#open + 1] = id
    end
  end
  return open
end

-- `part` is ATTEMPT/NUMBER.
local function part_is_open(part)
  local attempt, number = string.match(part, '^(.+)/(.+)$')
  return attempt ~= nil and call('SISMEMBER', PARTS .. attempt, number) == 1
end

local function ring(name)
  call('LPUSH', BELL .. name, 1)
  call('LTRIM', BELL .. name, 0, 15)
  call('EXPIRE', BELL .. name, 5)
end

-- `push` is LPUSH for the back of the queue and RPUSH for its front.
local function enqueue(push, pool, message)
  local attempt = string.match(header(message, 'part'), '^(.+)/')
  if not attempt then
    if call(push, QUEUE .. pool, message) == 1 then call('SADD', POOLS, pool) end
    return ring('jobs:' .. pool)
  end
  if call(push, SHARDS .. attempt, message) == 1 then
    call('LPUSH', TURNS .. pool, attempt)
  end
  ring('shards:' .. pool)
end

-- Writes the records of a message's jobs, and queues it.
local function admit(message)
  for position, id in ipairs(message.ids) do
    call('SET', RECORD .. id, QUEUED_HEAD .. message.tails[position] .. ',"submitted_at":' .. now_text .. '}')
  end
  call('HINCRBY', NEEDS, message.model, #message.ids)
  enqueue('LPUSH', message.pool, message.text)
end

-- The one way in which a lease ends: a message with work left goes back to the front of its queue.
-- `fate` is how its worker was lost ('crash' or 'hang'), or nil. Only what ran alone gets the blame.
local function release(lease, fate)
  local held = call('HMGET', LEASE .. lease, 'message', 'pool', 'alone')
  call('DEL', LEASE .. lease)
  call('ZREM', LEASES, lease)
  local message = held[1]
  if not message then return end
  if #mark(header(message, 'jobs'), QUEUED_HEAD) == 0 and not part_is_open(header(message, 'part')) then return end
  if fate then
    local entry = held[3] and held[3] ~= '' and (fate .. ':' .. held[3]) or 'lost'
    message = string.gsub(message, '"inferq_history": ?"', '%0' .. entry .. ' ', 1)
  end
  enqueue('RPUSH', held[2], message)
end

local function keep_until(key, deadline)
  if call('EXPIRETIME', key) < deadline then call('EXPIREAT', key, math.ceil(deadline)) end
end

-- The one way in which jobs end. Each entry has id, state, head and, for a later retry, perhaps request.
local function close(entries, seconds)
  local closed, news, needs, states = {}, {}, {}, {}
  local expiry = now + seconds
  local staging = call('EXISTS', STAGED) == 1
  local calling = call('EXISTS', CALLBACKS) == 1
  for index, job in ipairs(entries) do
    local key = RECORD .. job.id
    local record = call('GET', key)
    closed[index] = is_open(record) and 1 or 0
    if closed[index] == 1 then
      local model = string.match(record, '"model":"([^"]*)"')
      needs[model] = (needs[model] or 0) + 1
      record = with_head(record, job.head)
      call('SET', key, record, 'EX', seconds)
      call('PUBLISH', key, record)
      call('ZREM', OPEN, job.id)
      call('ZADD', ENDED .. job.state, expiry, job.id)
      states[job.state] = true
      if staging then call('ZADD', STAGED, 'XX', expiry, job.id) end
      if job.request then call('SET', REQUEST .. job.id, job.request, 'EX', seconds) end
      local callback = calling and call('HGET', CALLBACKS, job.id)
      if callback then
        -- It stays out of OPEN: a receiver that is down must not look like a need for more workers.
        admit(cmsgpack.unpack(callback))
        call('HDEL', CALLBACKS, job.id)
      end
      local channel = NEWS .. string.sub(job.id, 1, 8)
      news[channel] = news[channel] or {}
      table.insert(news[channel], job.id .. ' ' .. record)
    end
  end
  for state in pairs(states) do keep_until(ENDED .. state, expiry) end
  for model, count in pairs(needs) do
    if call('HINCRBY', NEEDS, model, -count) <= 0 then call('HDEL', NEEDS, model) end
  end
  for channel, lines in pairs(news) do call('PUBLISH', channel, table.concat(lines, '\n')) end
  return closed
end

-- Withdraws the shards of a run's present attempt.
local function withdraw(run)
  local held = call('HMGET', RUN .. run, 'attempt', 'pool')
  if not held[1] then return end
  call('DEL', SHARDS .. held[1], PARTS .. held[1])
  call('LREM', TURNS .. held[2], 0, held[1])
end

local function end_run(run, state, seconds)
  if call('ZREM', ACTIVE, run) == 0 then return 0 end
  withdraw(run)
  call('HSET', RUN .. run, 'state', state, 'finished_at', now_text)
  call('HDEL', RUN .. run, 'closing')
  call('EXPIRE', RUN .. run, seconds)
  call('EXPIRE', FINISHED .. run, seconds)
  call('ZADD', STAGED, 'XX', now + seconds, run)
  return 1
end

-- Once all parts are planned and done, queues the message that writes the run's closing files.
local function close_run_if_done(run)
  local held = call('HMGET', RUN .. run, 'attempt', 'pool', 'closing')
  if held[3] and call('EXISTS', PARTS .. held[1]) == 0 then
    call('SADD', PARTS .. held[1], 'end')
    enqueue('RPUSH', held[2], held[3])
  end
end

-- Redis's memory in use and its limit, which is 0 if there is none.
local function memory()
  local info = call('INFO', 'memory')
  return tonumber(string.match(info, 'used_memory:(%d+)')), tonumber(string.match(info, 'maxmemory:(%d+)') or 0)
end
