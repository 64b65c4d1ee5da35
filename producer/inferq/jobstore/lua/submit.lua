-- Writes records and messages in one step, so that a producer which dies leaves both or neither.
-- Answers for each message: 'ok', 'full', 'gone' (its model was removed), or the record that its job already has.
local used, limit = memory()
local short_of_memory = limit > 0 and used > limit * a.share
local answers = {}
for index, message in ipairs(a.messages) do
  local existing = call('GET', RECORD .. message.ids[1])
  if existing then
    answers[index] = existing
  elseif short_of_memory or call('ZCARD', OPEN) + #message.ids > a.max_jobs then
    answers[index] = 'full'
  elseif message.known and call('HEXISTS', CATALOG, message.model) == 0 then
    answers[index] = 'gone'
  else
    admit(message)
    for _, id in ipairs(message.ids) do call('ZADD', OPEN, now_text, id) end
    for id, callback in pairs(message.callbacks) do call('HSET', CALLBACKS, id, cmsgpack.pack(callback)) end
    answers[index] = 'ok'
  end
end
return answers
