-- Whether a worker may still write the outputs of a job or a part. With `alone`, notes what now runs by itself.
if call('EXISTS', LEASE .. a.lease) == 0 then return 0 end
if a.alone then call('HSET', LEASE .. a.lease, 'alone', a.alone) end
return (part_is_open(a.work) or is_open(call('GETRANGE', RECORD .. a.work, 0, 20))) and 1 or 0
