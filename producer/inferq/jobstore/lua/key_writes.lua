-- Lets one write at a time go to each of the callers' keys, and remembers deletes. See inferq/keyed.py.
local function begin(write)
  if write.lease and not may_write(write.lease, write.work) then return 'lost' end
  if tonumber(call('ZSCORE', DELETED, write.key) or 0) > write.stamp then return 'deleted' end
  local writers, contested = call('HGETALL', WRITERS .. write.key), false
  for index = 1, #writers, 2 do
    if writers[index] ~= write.writer then
      if now - writers[index + 1] < a.patience then return 'busy' end
      contested = true
    end
  end
  call('HSET', WRITERS .. write.key, write.writer, now_text)
  call('EXPIRE', WRITERS .. write.key, a.seconds)
  if write.deletes then call('ZADD', DELETED, string.format('%.0f', write.stamp), write.key) end
  return contested and 'contested' or 'alone'
end

local answers = {}
for index, write in ipairs(a.writes) do answers[index] = begin(write) end
return answers
