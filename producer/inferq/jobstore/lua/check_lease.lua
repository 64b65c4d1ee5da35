-- Whether a worker may still write the outputs of a job or a part. With `alone`, notes what now runs by itself.
local answers = {}
for index, each in ipairs(a.asked) do
  if each.alone and call('EXISTS', LEASE .. each.lease) == 1 then call('HSET', LEASE .. each.lease, 'alone', each.alone) end
  answers[index] = may_write(each.lease, each.work) and 1 or 0
end
return answers
