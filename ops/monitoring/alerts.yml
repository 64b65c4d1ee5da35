groups:
  - name: inferq
    rules:
      - alert: InferqUnreachable
        expr: up{job="inferq"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The gateway, or the Redis behind it, does not answer. /readyz says which.

      - alert: InferqPoolHasNoWorker
        expr: inferq_pool_workers == 0 and (inferq_queue_messages > 0 or inferq_run_rows_left > 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Work waits in the pool {{ $labels.pool }}, which no healthy worker serves.

      - alert: InferqJobsWaitLong
        expr: inferq_queue_oldest_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The oldest job has waited {{ $value | humanizeDuration }}. Add workers.

      - alert: InferqQueueNearlyFull
        expr: inferq_queue_jobs / inferq_queue_limit_jobs > 0.8
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The queue is {{ $value | humanizePercentage }} full. Add workers.

      - alert: InferqAppNearlyFull
        expr: inferq_app_queue_jobs / ignoring (app) group_left inferq_app_queue_limit_jobs > 0.8
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: The app {{ $labels.app }} has used {{ $value | humanizePercentage }} of its share of the queue.

      - alert: InferqRedisNearlyFull
        expr: inferq_redis_memory_bytes / inferq_redis_memory_limit_bytes > 0.8
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Redis will soon refuse jobs. Run `inferq jobs purge`, raise its maxmemory, or lower INFERQ_RECORD_SECONDS.

      - alert: InferqWorkerHung
        expr: increase(inferq_worker_hangs_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A worker ran past INFERQ_JOB_SECONDS and was replaced. Its log names the job.

      # Bad URLs and bad images are the callers' faults, so they are left out.
      - alert: InferqModelFails
        expr: >
          sum by (model) (rate(inferq_jobs_total{outcome=~"model_failed|worker_crashed"}[10m]))
          / sum by (model) (rate(inferq_jobs_total[10m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the jobs of {{ $labels.model }} fail in the model."

      - alert: InferqWorkerCannotWork
        expr: inferq_workers{health=~"unhealthy|waiting"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A worker on {{ $labels.device }} is {{ $labels.health }}. `inferq status` says why.
