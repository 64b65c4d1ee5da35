-- Answers, for each of `a.pools`, how many of its messages no worker has taken.
local counts = {}
for index, pool in ipairs(a.pools) do
  counts[index] = call('LLEN', QUEUE .. pool)
  for _, key in ipairs(subqueues(pool)) do counts[index] = counts[index] + call('LLEN', key) end
end
return counts
