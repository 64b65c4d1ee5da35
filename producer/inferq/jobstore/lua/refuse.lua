-- Gives a task that could not become a job its final record, unless its id is taken. Answers 1 if it was not.
if not call('SET', RECORD .. a.id, a.record, 'NX', 'EX', a.seconds) then return 0 end
announce(RECORD .. a.id, a.record)
call('ZADD', ENDED .. a.state, now + a.seconds, a.id)
keep_until(ENDED .. a.state, now + a.seconds)
return 1
