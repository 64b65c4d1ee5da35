-- Notes staging folders before anything is written to them, so that none is ever left behind.
for _, id in ipairs(a.ids) do
  if a.seconds then call('ZADD', STAGED, now + a.seconds, id) else call('ZREM', STAGED, id) end
end
return 1
