-- Writes records and messages in one step, so that a producer which dies leaves both or neither.
-- Answers for each message: 'ok', 'memory' or 'jobs' (that limit is reached), 'gone' (the name asked for no longer means
-- its model), or the record that its job already has.
local short_of_memory = fill() > 1
local answers = {}

local function means(ref, model)
  local spec = call('HGET', CATALOG, ref)
  if spec and string.sub(spec, 1, 1) == '@' then spec = call('HGET', CATALOG, string.sub(spec, 2)) end
  local name, version = string.match(spec or '', '"name":"([^"]*)","version":(%d+)')
  return name ~= nil and name .. ':' .. version == model
end

for index, message in ipairs(a.messages) do
  local existing = call('GET', RECORD .. message.ids[1])
  if existing then
    answers[index] = existing
  elseif short_of_memory then
    answers[index] = 'memory'
  elseif call('ZCARD', OPEN) + #message.ids > a.max_jobs then
    answers[index] = 'jobs'
  elseif message.asked and not means(message.asked, message.model) then
    answers[index] = 'gone'
  else
    admit(message)
    local scored = {}
    for _, id in ipairs(message.ids) do append(scored, now_text, id) end
    call_with(scored, 'ZADD', OPEN)
    for id, callback in pairs(message.callbacks) do call('HSET', CALLBACKS, id, cmsgpack.pack(callback)) end
    answers[index] = 'ok'
  end
end
return answers
