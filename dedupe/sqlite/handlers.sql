-- name: remember
replace into semel_handlers (app, name, topics, queue, foreign_queue, ttl, details)
values (:app, :name, cast(:topics as text), :queue, :foreign, :ttl, :details)

-- name: known
select name, topics, queue, foreign_queue, ttl, details
from semel_handlers
where app = :app
order by name

-- name: forget
delete from semel_handlers where app = :app and name = :name

-- name: forget_brake
-- On the side file, as is the next.
delete from semel_brakes where app = :app and handler = :name

-- name: workers
select json_group_array(id) from semel_workers

-- name: counts
select handler, sum(kind = 'running'), sum(kind in ('waiting', 'behind')), sum(kind = 'dead'),
    sum(kind = 'behind')
from (
    select handler, 'running' as kind from semel_records indexed by semel_records_running
    where app = :app and owner is not null
        and (envelope is not null or owner in (select value from json_each(:workers)))
    union all
    select handler, iif(due_at is null, 'behind', 'waiting')
    from semel_records indexed by semel_records_waiting
    where app = :app and state = 'waiting'
    union all
    select handler, 'dead' from semel_records indexed by semel_records_dead
    where app = :app and state = 'dead'
)
group by handler
