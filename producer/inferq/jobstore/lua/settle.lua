-- Ends jobs, then leases. A worker that has lost its lease changes nothing.
local held, entries, answers = {}, {}, {}
for _, job in ipairs(a.jobs) do
  held[job.lease] = held[job.lease] or call('EXISTS', LEASE .. job.lease)
  if held[job.lease] == 1 then entries[#entries + 1] = job end
end
local closed, position = close(entries, a.seconds), 0
for index, job in ipairs(a.jobs) do
  position = position + held[job.lease]
  answers[index] = held[job.lease] == 1 and closed[position] or 0
end
for _, lease in ipairs(a.leases) do release(lease) end
return answers
