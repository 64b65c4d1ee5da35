-- Once Redis is half full, drops the copies of embeddings from the oldest records, since S3 has them too.
-- Answers 1 if there may be more to do.
if fill() < 0.5 then return 0 end
local ended, after = ENDED .. 'succeeded', '(' .. (call('GET', SLIMMED) or 0)
local found = call('ZRANGEBYSCORE', ended, after, '+inf', 'WITHSCORES', 'LIMIT', 0, 500)
if #found == 0 then return 0 end
-- Jobs that ended together share their score, so the step takes in all that have the last one.
local last = found[#found]
for _, id in ipairs(call('ZRANGEBYSCORE', ended, after, last)) do
  local record = call('GET', RECORD .. id) or ''
  local slim, count = string.gsub(record, '^({"status":"SUCCESS","result":{"uri":[^{]-),"npy":%b{}', '%1', 1)
  if count > 0 then call('SET', RECORD .. id, slim, 'KEEPTTL') end
end
call('SET', SLIMMED, last, 'EXAT', math.ceil(last))
return #found == 1000 and 1 or 0
