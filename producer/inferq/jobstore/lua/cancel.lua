-- The record is what says that a job is cancelled, so its message may stay in the queue.
return close({a.ending}, a.seconds)
