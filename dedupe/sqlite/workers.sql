-- name: join
insert into semel_workers (app, id, process, host, pid, handlers, lease, seen_at, score)
values (:app, :id, :process, :host, :pid, cast(:handlers as text), :lease, :now, :score)
on conflict (id) do nothing

-- name: beat
update semel_workers set seen_at = :now, score = :score where id = :id returning 1

-- name: reap
delete from semel_workers
where app = :app and lease <= :contact and seen_at < :now - lease * 1e6
returning id, process, host, pid, handlers, lease, seen_at, score

-- name: deregister
delete from semel_workers where app = :app and process = :process

-- name: members
select id, process, host, pid, handlers, lease, seen_at, score
from semel_workers
where app = :app
order by id
