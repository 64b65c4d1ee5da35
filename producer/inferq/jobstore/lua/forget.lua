-- Drops the records of finished jobs. Answers 0 for a job that is still open.
local answers = {}
for index, id in ipairs(a.ids) do
  answers[index] = is_open(call('GETRANGE', RECORD .. id, 0, 20)) and 0 or 1
  if answers[index] == 1 then
    call('DEL', RECORD .. id, REQUEST .. id)
    for _, state in ipairs({'succeeded', 'failed', 'cancelled'}) do call('ZREM', ENDED .. state, id) end
    call('ZADD', STAGED, 'XX', now, id)
  end
end
return answers
