-- Guards changes to the models. Only the holder of the lock writes the cache, so it never gets ahead of S3.
if a.step == 'lock' then
  local holder = call('GET', CATALOG_LOCK)
  if holder and holder ~= a.token then return 0 end
  call('SET', CATALOG_LOCK, a.token, 'PX', math.ceil(a.seconds * 1000))
  return 1
end
if call('GET', CATALOG_LOCK) ~= a.token then return 0 end

if a.step == 'renew' then
  call('PEXPIRE', CATALOG_LOCK, math.ceil(a.seconds * 1000))
elseif a.step == 'unlock' then
  call('DEL', CATALOG_LOCK)
elseif a.step == 'cache' then
  for _, field in ipairs(call('HKEYS', CATALOG)) do
    if string.match(field, '^[^:]*') == a.name then call('HDEL', CATALOG, field) end
  end
  call_with(a.drop, 'SREM', UNLOADED)
  call('HSET', CATALOG, EDITION, a.token)
  for field, value in pairs(a.entries) do call('HSET', CATALOG, field, value) end
elseif a.step == 'retire' then
  -- Once the version is out of the cache no submit can name it, so the count cannot rise again.
  local jobs, runs = tonumber(call('HGET', NEEDS, a.ref) or 0), 0
  for _, run in ipairs(call('ZRANGE', ACTIVE, 0, -1)) do
    for ref in string.gmatch(call('HGET', RUN .. run, 'model') or '', '%S+') do
      if ref == a.ref then runs = runs + 1 end
    end
  end
  if jobs + runs == 0 then call('HDEL', CATALOG, a.ref, a.name) end
  return {jobs, runs}
end
return 1
