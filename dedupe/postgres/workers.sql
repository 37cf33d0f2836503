-- name: join
insert into semel.workers (app, session, id, process, host, pid, handlers, lease, score)
values ($1, $2, $3, $4, $5, $6, $7, $8, $9)
on conflict (id) do nothing

-- name: beat
update semel.workers set seen_at = now(), score = $2 where id = $1 returning 1

-- name: reap
-- A process that is stopped, not gone, still holds its locks until its sessions are ended.
with dead as (
    delete from semel.workers
    where app = $1 and lease <= $2 and seen_at < now() - lease * interval '1 second'
    returning id, process, host, pid, handlers, lease, seen_at, score, session
)
select dead.*, (
    select count(pg_terminate_backend(backend.pid))
    from pg_stat_activity backend
    where backend.application_name = dead.session and backend.state <> 'idle'
        and backend.usename = current_user and backend.datname = current_database()
        and backend.pid <> pg_backend_pid()
) as sessions_ended
from dead

-- name: deregister
delete from semel.workers where app = $1 and process = $2

-- name: members
select id, process, host, pid, handlers, lease, seen_at, score
from semel.workers
where app = $1
order by id
