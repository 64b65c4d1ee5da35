-- Precedes every script. `a` holds the script's arguments.
local a = cmsgpack.unpack(ARGV[1])
local call = redis.call

-- A script that is refused a command halfway keeps the writes that it has made, so the rights are checked first.
for _, command in ipairs(a.rights or {}) do
  if not redis.acl_check_cmd(unpack(command)) then
    return redis.error_reply('NOPERM this user may not run ' .. command[1] .. ' ' .. (command[2] or ''))
  end
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6
local now_text = string.format('%.6f', now)
local QUEUED_HEAD = '{"status":"PENDING","result":null,"traceback":null'
local REVOKED_HEAD = '{"status":"REVOKED","traceback":null,"result":{"exc_type":"JobFailed",' ..
  '"exc_module":"inferq.errors","exc_message":["cancelled","The job was revoked."]}'
local closed = {} -- the jobs that this script has ended

local function words(text)
  return string.gmatch(text, '%S+')
end

-- An inferq_ header of a message. They come first, so a large body is never searched.
local function header(message, name)
  return string.match(message, '"inferq_' .. name .. '": ?"([^"]*)"') or ''
end

-- Whether a stock Celery app wrote it.
local function is_foreign(message)
  return not string.find(message, '"inferq_jobs"', 1, true)
end

-- The model and the app of a message. Those of the first release name neither.
local function owner(message)
  local model, app = string.match(header(message, 'owner'), '^(%S*) (%S*)$')
  return model or '', app or ''
end

local function subqueue(pool, model, app)
  return SUBQUEUE .. pool .. ' ' .. model .. ' ' .. app
end

local function subqueues(pool)
  local found = {FOREIGN .. pool}
  for _, model in ipairs(call('ZRANGE', SHARES .. pool, 0, -1)) do
    for _, app in ipairs(call('ZRANGE', SHARES .. pool .. ' ' .. model, 0, -1)) do
      found[#found + 1] = subqueue(pool, model, app)
    end
  end
  return found
end

-- Adds to a count in a hash, which holds none that is not above zero.
local function add_count(key, field, count)
  if call('HINCRBY', key, field, count) <= 0 then call('HDEL', key, field) end
end

local function count_open(model, pool, app, count)
  add_count(NEEDS, model, count)
  add_count(WORK, pool .. ' ' .. model, count)
  if app then add_count(APP_JOBS, app, count) end
end

-- Records are matched, not parsed: Lua's JSON would turn [] into {}, and lose the digits of long numbers.
local function status_of(record)
  return string.match(record or '', '^{"status":"(%u+)"')
end

local function is_open(record)
  local status = status_of(record)
  return status == 'PENDING' or status == 'STARTED'
end

local function with_head(record, head)
  return head .. string.sub(record, (string.find(record, ',"task_id":', 1, true)))
end

-- Calls a command with many arguments, a bounded and even number at a time. Answers the joined lists that come back.
local function call_with(values, ...)
  local command, answers = {...}, {}
  for first = 1, #values, 2000 do
    local arguments, shift = {unpack(command)}, #command - first + 1
    for index = first, math.min(first + 1999, #values) do arguments[index + shift] = values[index] end
    local answer = call(unpack(arguments))
    if command[1] == 'MGET' then
      for index = 1, #arguments - 1 do answers[first + index - 1] = answer[index] end
    end
  end
  return answers
end

local function append(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

local function model_of(record)
  return string.match(record, '"model":"([^"]*)"', (string.find(record, '"model":', 1, true)))
end

-- A revoke reaches stock Celery workers too, and they write a record of their own over the job's. It then still has to
-- end here, by what its message says of it.
local close
local function cancel_overwritten(id, message, pool)
  local model, app = owner(message)
  local tail = string.format(',"task_id":"%s","format":1,"kind":"%s","model":"%s","pool":"%s"%s,"submitted_at":%s}', id,
    string.match(message, '"task": ?"inferq%.(%a+)"') or '', string.match(model, '^[^/]*'), pool,
    app ~= '' and ',"app":"' .. app .. '"' or '', call('ZSCORE', OPEN, id))
  local seconds = math.max(call('TTL', RECORD .. id), 60)
  call('SET', RECORD .. id, QUEUED_HEAD .. tail)
  close({{state = 'cancelled', ids = {id}, heads = {REVOKED_HEAD}}}, seconds)
end

-- Gives the open jobs among `text`'s ids a new head. Answers them, and the record of one.
-- A job that is queued already keeps its note.
local function mark(text, head, message, pool)
  local ids, names, open, changes, sample = {}, {}, {}, {}, nil
  for id in words(text) do
    if not closed[id] then ids[#ids + 1], names[#names + 1] = id, RECORD .. id end
  end
  for index, record in ipairs(call_with(names, 'MGET')) do
    if is_open(record) then
      if head ~= QUEUED_HEAD or status_of(record) ~= 'PENDING' then
        append(changes, names[index], with_head(record, head))
      end
      open[#open + 1], sample = ids[index], record
    elseif message and record and not status_of(record) and call('ZSCORE', OPEN, ids[index]) then
      cancel_overwritten(ids[index], message, pool)
    end
  end
  call_with(changes, 'MSET')
  return open, sample
end

-- `part` is ATTEMPT/NUMBER.
local function part_is_open(part)
  local attempt, number = string.match(part, '^(.+)/(.+)$')
  return attempt ~= nil and call('SISMEMBER', PARTS .. attempt, number) == 1
end

local function wake(name)
  call('LPUSH', BELL .. name, 1)
  call('LTRIM', BELL .. name, 0, 15)
  call('EXPIRE', BELL .. name, 5)
end

-- `push` is LPUSH for the back of the queue and RPUSH for its front.
local function enqueue(push, pool, message)
  local attempt = string.match(header(message, 'part'), '^(.+)/')
  if not attempt then
    local has_backlog = call('EXISTS', SHARES .. pool) == 1
    if not has_backlog or call(push .. 'X', subqueue(pool, owner(message)), message) == 0 then
      if call(push, QUEUE .. pool, message) == 1 then call('SADD', POOLS, pool) end
      if has_backlog then wake('express:' .. pool) end
    end
    -- Redis would wake the worker that has waited longest, whose caches are the coldest.
    local idle = call('GETDEL', IDLE .. pool)
    return wake(idle and 'worker:' .. idle or 'jobs:' .. pool)
  end
  if call(push, SHARDS .. attempt, message) == 1 then
    call('LPUSH', TURNS .. pool, attempt)
  end
  wake('shards:' .. pool)
end

-- Writes the records of a message's jobs, and queues it.
local function admit(message)
  local records, ending = {}, ',"submitted_at":' .. now_text .. '}'
  for position, id in ipairs(message.ids) do
    append(records, RECORD .. id, QUEUED_HEAD .. message.tails[position] .. ending)
  end
  call_with(records, 'MSET')
  count_open(message.model, message.pool, message.app, #message.ids)
  enqueue('LPUSH', message.pool, message.text)
end

local function has_work(message, pool)
  return is_foreign(message) or #mark(header(message, 'jobs'), QUEUED_HEAD, message, pool) > 0
    or part_is_open(header(message, 'part'))
end

-- Says why a run's attempt waits, for the next `seconds`.
local function note_run(attempt, note, seconds)
  call('SET', RUN_NOTE .. attempt, note, 'EX', math.ceil(seconds))
end

local function with_entry(message, entry)
  return (string.gsub(message, '"inferq_history": ?"', '%0' .. entry .. ' ', 1))
end

-- Keeps a message out of its queue for a while. Its history says how long it has waited in all, as CAUSE@SECONDS.
local function defer(message, pool, deferral)
  message = string.gsub(message, '("inferq_history": ?"[^"]-)' .. deferral.cause .. '@[%d.]+ ', '%1', 1)
  message = with_entry(message, string.format('%s@%.1f', deferral.cause, deferral.waited))
  call('HSET', DEFERRAL .. deferral.lease, 'message', message, 'pool', pool, 'cause', deferral.cause,
    'note', deferral.note, 'push', deferral.ahead and 'RPUSH' or 'LPUSH')
  call('ZADD', DEFERRED, now + deferral.seconds, deferral.lease)
  local attempt = string.match(header(message, 'part'), '^(.+)/')
  if attempt then note_run(attempt, deferral.note, deferral.seconds + 15) end
end

-- The one way in which a lease ends: a message with work left goes back to the front of its queue, unless there is a
-- `deferral`. `entry`, if given, is added to the message's history.
local function release(lease, entry, deferral)
  local held = call('HMGET', LEASE .. lease, 'message', 'pool')
  call('DEL', LEASE .. lease)
  call('ZREM', LEASES, lease)
  local message = held[1]
  if not message or not has_work(message, held[2]) then return end
  if deferral then return defer(message, held[2], deferral) end
  enqueue('RPUSH', held[2], entry and with_entry(message, entry) or message)
end

-- Whether a lease stands, and the job or part `work` is open.
local function may_write(lease, work)
  return call('EXISTS', LEASE .. lease) == 1 and (part_is_open(work) or is_open(call('GETRANGE', RECORD .. work, 0, 30)))
end

-- Ends the leases of workers that were lost by `fate`, 'crash' or 'hang'. What ran alone gets the blame, as FATE:ITEM,
-- and the worker's other messages were 'near' it. If nothing ran alone, all are just 'lost'.
local function release_lost(leases, fate)
  local blame, explained = {}, {}
  for _, lease in ipairs(leases) do
    local alone = call('HGET', LEASE .. lease, 'alone')
    if alone and alone ~= '' then
      blame[lease], explained[string.match(lease, '^[^/]*')] = fate .. ':' .. alone, true
    end
  end
  for index = #leases, 1, -1 do
    local lease = leases[index]
    release(lease, blame[lease] or explained[string.match(lease, '^[^/]*')] and 'near' or 'lost')
  end
end

local function keep_until(key, deadline)
  if call('EXPIRETIME', key) < deadline then call('EXPIREAT', key, math.ceil(deadline)) end
end

-- Waiters also read records from time to time, so a right that has just been taken away must not stop the script.
local function announce(channel, text)
  redis.pcall('PUBLISH', channel, text)
end

-- The one way in which jobs end. Each ending has a state, ids, a head for each and, for a later retry, perhaps a
-- request. Answers how many jobs of each were still open.
function close(endings, seconds)
  local counts, news, needs, ended = {}, {}, {}, {}
  local expiry, lasting = string.format('%.3f', now + seconds), tostring(seconds)
  local staging = call('EXISTS', STAGED) == 1
  local calling = call('EXISTS', CALLBACKS) == 1
  for index, ending in ipairs(endings) do
    local scored, names = {}, {}
    for position, id in ipairs(ending.ids) do names[position] = RECORD .. id end
    for position, record in ipairs(call_with(names, 'MGET')) do
      local id, key = ending.ids[position], names[position]
      if is_open(record) and not closed[id] then
        -- The model, and then the pool and the app if it has any.
        local fields = string.match(record, '^(.-),"[sd]', (string.find(record, '"model":', 1, true)))
        needs[fields] = (needs[fields] or 0) + 1
        record = with_head(record, ending.heads[position])
        call('SET', key, record, 'EX', lasting)
        announce(key, record)
        ended[#ended + 1], closed[id] = id, true
        append(scored, expiry, id)
        if ending.request then call('SET', REQUEST .. id, ending.request, 'EX', seconds) end
        local callback = calling and call('HGET', CALLBACKS, id)
        if callback then
          -- It stays out of OPEN: a receiver that is down must not look like a need for more workers.
          admit(cmsgpack.unpack(callback))
          call('HDEL', CALLBACKS, id)
        end
        local prefix = string.sub(id, 1, 8)
        news[prefix] = news[prefix] or {}
        append(news[prefix], id, record)
      end
    end
    counts[index] = #scored / 2
    if #scored > 0 then
      call_with(scored, 'ZADD', ENDED .. ending.state)
      keep_until(ENDED .. ending.state, now + seconds)
      if staging then call_with(scored, 'ZADD', STAGED, 'XX') end
    end
  end
  call_with(ended, 'ZREM', OPEN)
  for fields, count in pairs(needs) do
    local named = cjson.decode('{' .. fields .. '}')
    count_open(named.model, named.pool or 'default', named.app, -count)
  end
  for prefix, lines in pairs(news) do announce(NEWS .. prefix, table.concat(lines, '\n')) end
  return counts
end

-- Withdraws the shards of a run's present attempt.
local function withdraw(run)
  local held = call('HMGET', RUN .. run, 'attempt', 'pool')
  if not held[1] then return end
  call('DEL', SHARDS .. held[1], PARTS .. held[1], RUN_NOTE .. held[1])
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

-- How full Redis is, as a share of the use at which it takes no more work.
local function fill()
  local info = call('INFO', 'memory')
  local limit = tonumber(string.match(info, 'maxmemory:(%d+)') or 0)
  return limit > 0 and string.match(info, 'used_memory:(%d+)') / (limit * a.share) or 0
end

local function has_replica()
  return string.find(call('INFO', 'replication'), 'state=online', 1, true) and 1 or 0
end
