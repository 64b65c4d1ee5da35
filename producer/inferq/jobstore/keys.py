"""Every Redis key and channel. A name that ends in a separator is a prefix.

The Lua scripts see each of these under the same name.
"""

RECORD = "celery-task-meta-"  # + job id: its record, and the channel on which Celery's clients wait
REQUEST = "inferq:request:"  # + job id: the request of a job that did not succeed, kept as long as its record
OPEN = "inferq:open"  # sorted set: queued and running jobs, by time of submit
ENDED = "inferq:ended:"  # + final state: sorted set of jobs, by the time when their record expires
NEEDS = "inferq:needs"  # hash: NAME:VERSION -> open jobs that need it
WORK = "inferq:work"  # hash: "POOL NAME:VERSION" -> open jobs
COSTS = "inferq:costs"  # hash: "POOL MODEL" -> the seconds that a worker process last took for one item; lasts 30 days
APP_JOBS = "inferq:app-jobs"  # hash: app -> open jobs
KEYED = "inferq:keyed:"  # + a hash of a model's name, an app and a key: set of the recent jobs for that key
REVOKED = "inferq:revoked:"  # + task id: it was revoked, perhaps before it became a job
HANGS = "inferq:hangs"  # how many workers have hung
NEWS = "inferq:news:"  # + the first 8 characters of job ids: channel with the id and record of each that ends, as lines
CALLBACKS = "inferq:callbacks"  # hash: open job -> the callback job to queue when it ends
STAGED = "inferq:staged"  # sorted set: jobs and runs with a staging folder in S3, by when to look at it again
SLIMMED = "inferq:slimmed"  # the score in ENDED up to which records have lost their copies of embeddings

WRITERS = "inferq:writers:"  # + a hash of a key's URI: hash of the writes to it that began and have not ended -> when
DELETED = "inferq:deleted"  # sorted set: the hashes of deleted keys, by the stamp of the delete

QUEUE = "inferq."  # + pool: list of Celery messages with jobs, as they arrive
SUBQUEUE = "inferq:subqueue:"  # + "POOL MODEL APP": list of those that have to wait
SHARES = "inferq:shares:"  # + pool: sorted set of waiting models, by their seconds; + "POOL MODEL": of apps, by jobs
USED = "inferq:used:"  # + pool: hash of model -> the seconds of its present turn
NEW = "inferq:new:"  # + pool: sorted set of "MODEL APP" whose subqueue has just begun, and may be short
FOREIGN = "inferq:foreign:"  # + pool: list of stock Celery apps' tasks, which workers turn into jobs
POOLS = "inferq:pools"  # set: the pools whose queue may have messages
SHARDS = "inferq.run."  # + attempt: list of Celery messages with the shards of one run
TURNS = "inferq:turns:"  # + pool: list of attempts with waiting shards, rotated so that runs share workers
BELL = "inferq:bell:"  # + jobs:, express: or shards:POOL, or worker:NAME: short-lived list that wakes a worker
IDLE = "inferq:idle:"  # + pool: for a moment, the worker that last ran out of work

LEASE = "inferq:lease:"  # + lease: hash with a message that a worker holds, and where it came from
LEASES = "inferq:leases"  # sorted set: leases, by deadline
DEFERRAL = "inferq:deferral:"  # + the lease that it was under: hash with a message that is set aside, and why
DEFERRED = "inferq:deferred"  # sorted set: those messages, by when they go back to their queue
PRIVATE = "inferq:private"  # sorted set: pools that belong to one command, by when they count as abandoned

WORKERS = "inferq:workers"  # sorted set: worker names, by when they count as gone
WORKER = "inferq:worker:"  # + name: that worker's last report

RUNS = "inferq:runs"  # sorted set: runs, by time of start
RUN = "inferq:run:"  # + run id: hash with its state and counts
ACTIVE = "inferq:active"  # sorted set: unfinished runs, by when they count as abandoned by their client
PARTS = "inferq:parts:"  # + attempt: set of parts that are queued or being worked on
RUN_NOTE = "inferq:run-note:"  # + attempt: for a while, why some of it waits
FINISHED = "inferq:finished:"  # + run id: list of the parts that this attempt finished

CATALOG = "inferq:catalog"  # hash, a cache of S3: NAME or NAME:VERSION -> its spec, ALIAS -> "@" + its target
EDITION = "#edition"  # the field of CATALOG that changes whenever the others do
UNLOADED = "inferq:unloaded"  # set: the NAME:VERSIONs that a Triton client has unloaded
CATALOG_LOCK = "inferq:catalog-lock"  # who is changing the models in S3
