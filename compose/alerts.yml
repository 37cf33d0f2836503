# Every replica reports the same store-wide gauges, so they are joined with max, never sum.
groups:
  - name: semel
    rules:
      - alert: SemelDeadLetters
        expr: max by (app, handler) (semel_dead_letters) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: {{ $labels.handler }} has {{ $value }} dead letters."
          description: Run `semel dlq summary`, mend the cause, then replay or discard them.

      - alert: SemelBacklogStalled
        # A retry is no progress. A pause is meant, and an open breaker has its own alert.
        # Handlers that share a queue share its backlog, so the progress of any of them counts.
        expr: |
          max by (app, handler) (semel_backlog_messages) > 0
          unless on (app, handler) (
            semel_handler_queue and on (app, queue) (
              semel_handler_queue and on (app, handler) (
                sum by (app, handler) (rate(semel_messages_total{outcome!="waiting"}[5m])) > 0
                or max by (app, handler) (semel_paused + semel_breaker_open) > 0
              )
            )
          )
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: {{ $labels.handler }} has a backlog and finishes nothing."
          description: Run `semel status`, and look in the log for failures or a handler that hangs.

      - alert: SemelOutboxOld
        # A timer counts only from its due time.
        expr: max by (app) (semel_outbox_age_seconds) > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: a message has been in the outbox for {{ $value | humanizeDuration }}."
          description: Run `semel outbox list`, which shows why the broker refuses it.

      - alert: SemelScheduleLate
        expr: max by (app, handler) (semel_schedule_lag_seconds) > 300
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.app }}: the schedule {{ $labels.handler }} is {{ $value | humanizeDuration }} late."
          description: Run `semel status`. No worker runs it, or one is catching up after downtime.

      - alert: SemelWorkerDown
        # A stopped container leaves the DNS, and its `up` goes with it.
        expr: up{job="semel"} == 0 or absent(up{job="semel"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A worker does not answer, or there is none.
          description: Look at its log. If it still runs, a handler may be blocking its event loop.

      - alert: SemelHandlerUnserved
        expr: max by (app, handler) (semel_workers) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: no live worker runs {{ $labels.handler }}."
          description: Look for processes that keep restarting, or an --only that leaves it out.

      - alert: SemelServerUnreachable
        expr: min by (app, server) (semel_reachable) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: a worker cannot reach the {{ $labels.server }}."
          description: Workers wait, and go on by themselves once it is back. Their log has the error.

      - alert: SemelWorkerStalled
        # The server answers a probe, so it is read-only, full, or short of replicas.
        expr: max by (app, server) (semel_stalled and semel_reachable == 1) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: a worker makes no progress, as it waits for the {{ $labels.server }}."
          description: Run `semel status` or read the worker's log, which have the server's error.

      - alert: SemelOrphanedClaims
        expr: max by (app, handler) (semel_orphaned_claims) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: {{ $value }} messages of {{ $labels.handler }} were claimed and are gone."
          description: The store may have lost commits in a failover. Run `semel orphans`, and follow the runbook.

      - alert: SemelBreakerOpen
        expr: max by (app, handler) (semel_breaker_open) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.app }}: the breaker of {{ $labels.handler }} is open."
          description: Its runs keep failing; the log has the error. It closes when a trial succeeds.
