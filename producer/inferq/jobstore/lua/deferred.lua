-- The cause and the note of each deferred message that still has work, for up to 200.
local found = {}
for _, name in ipairs(call('ZREVRANGE', DEFERRED, 0, 199)) do
  local held = call('HMGET', DEFERRAL .. name, 'message', 'cause', 'note')
  if held[1] and has_work(held[1]) then found[#found + 1] = {held[2], held[3]} end
end
return found
