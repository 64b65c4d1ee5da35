-- Writes records and messages in one step, so that a producer which dies leaves both or neither.
-- Answers for each message: 'ok', 'memory', 'jobs' or 'app' (that limit is reached), 'gone' (the name asked for no longer means
-- its model), or the record that its job already has.
local short_of_memory = fill() > 1
local answers = {}

local function means(ref, model)
  local spec = call('HGET', CATALOG, ref)
  if spec and string.sub(spec, 1, 1) == '@' then spec = call('HGET', CATALOG, string.sub(spec, 2)) end
  local name, version = string.match(spec or '', '"name":"([^"]*)","version":(%d+)')
  return name ~= nil and name .. ':' .. version == model
end

-- An app has its share whatever the others hold. A task that Redis has accepted already is never refused.
local function limit_reached(message)
  if message.is_accepted then return nil end
  if short_of_memory then return 'memory' end
  if message.app then return (call('HGET', APP_JOBS, message.app) or 0) + #message.ids > a.max_app_jobs and 'app' end
  return call('ZCARD', OPEN) + #message.ids > a.max_jobs and 'jobs'
end

for index, message in ipairs(a.messages) do
  local existing = call('GET', RECORD .. message.ids[1])
  local limit = not existing and limit_reached(message)
  if existing then
    answers[index] = existing
  elseif limit then
    answers[index] = limit
  elseif message.asked and not means(message.asked, message.model) then
    answers[index] = 'gone'
  else
    admit(message)
    local scored = {}
    for _, id in ipairs(message.ids) do append(scored, now_text, id) end
    call_with(scored, 'ZADD', OPEN)
    for id, callback in pairs(message.callbacks) do call('HSET', CALLBACKS, id, cmsgpack.pack(callback)) end
    for id, key in pairs(message.keyed) do
      call('SADD', KEYED .. key, id)
      call('EXPIRE', KEYED .. key, 2 * a.seconds)
    end
    answers[index] = 'ok'
  end
end
return answers
