-- Whether a worker may still write the outputs of a job or a part. With `alone`, notes what now runs by itself.
local answers = {}
for index, each in ipairs(a.asked) do
  local held = call('EXISTS', LEASE .. each.lease) == 1
  if held and each.alone then call('HSET', LEASE .. each.lease, 'alone', each.alone) end
  local open = part_is_open(each.work) or is_open(call('GETRANGE', RECORD .. each.work, 0, 20))
  answers[index] = held and open and 1 or 0
end
return answers
