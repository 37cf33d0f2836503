-- name: exists
-- From the catalogue, not by name lookup: a session's cache may still hold "no such table".
select exists (select from pg_namespace where nspname = $1),
    exists (select from pg_tables where schemaname = $1 and tablename = 'migrations')

-- name: encoding
select current_setting('server_encoding')

-- name: applied
select number, oldest_semel from semel.migrations

-- name: switched_off
select name from pg_settings
where name in ('fsync', 'synchronous_commit', 'full_page_writes') and setting = 'off'
order by name

-- name: replication
-- Without pg_monitor a role sees that there are standbys, but not in which state.
select pg_is_in_recovery(), current_setting('synchronous_standby_names'),
    current_setting('synchronous_commit'), current_setting('client_min_messages'),
    count(*) filter (where datname is null),  -- logical replication is connected to a database
    count(*) filter (where sync_state is distinct from 'async')
from pg_stat_replication left join pg_stat_activity using (pid)

-- name: now
select now()

-- name: advance
with shift as (
    select $2::double precision * interval '1 second' as span
), records as (
    update semel.records
    set changed_at = changed_at - span, expires_at = expires_at - span, due_at = due_at - span,
        deferred_at = deferred_at - span
    from shift where app = $1
    returning key
), steps as (
    update semel.steps set began_at = began_at - span, ended_at = ended_at - span
    from shift where record in (select key from records)
), flow_controls as (
    update semel.brakes set open_until = open_until - span, next_run = next_run - span
    from shift where app = $1
), gone_workers as (
    update semel.workers set gone_at = gone_at - span from shift where app = $1 || ' (gone)'
)
update semel.outbox
set created_at = created_at - span, due_at = due_at - span, timer_at = timer_at - span
from shift where app in ($1, $3)
