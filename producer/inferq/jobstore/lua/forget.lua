-- Drops the records of finished jobs. Answers 0 for a job that is still open.
local answers, ids, names, due = {}, {}, {}, {}
for index, id in ipairs(a.ids) do
  answers[index] = is_open(call('GETRANGE', RECORD .. id, 0, 30)) and 0 or 1
  if answers[index] == 1 then
    ids[#ids + 1] = id
    append(names, RECORD .. id, REQUEST .. id)
    append(due, now_text, id)
  end
end
call_with(names, 'DEL')
for _, state in ipairs({'succeeded', 'failed', 'cancelled'}) do call_with(ids, 'ZREM', ENDED .. state) end
call_with(due, 'ZADD', STAGED, 'XX')
return answers
