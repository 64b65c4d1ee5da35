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
    for position, id in ipairs(message.ids) do
      call('SET', RECORD .. id, QUEUED_HEAD .. message.tails[position] .. ',"submitted_at":' .. now_text .. '}')
      call('ZADD', OPEN, now_text, id)
    end
    call('HINCRBY', NEEDS, message.model, #message.ids)
    enqueue('LPUSH', message.pool, message.text)
    answers[index] = 'ok'
  end
end
return answers
