-- Notes which item of a lease now runs by itself, so that a crash can be put down to it.
if call('EXISTS', LEASE .. a.lease) == 1 then call('HSET', LEASE .. a.lease, 'alone', a.item) end
return 1
