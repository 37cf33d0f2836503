-- name: remember
insert into semel.handlers (app, name, topics, queue, foreign_queue, ttl, details)
values ($1, $2, $3, $4, $5, $6, $7)
on conflict (app, name) do update
set topics = $3, queue = $4, foreign_queue = $5, ttl = $6, details = $7

-- name: known
select name, topics, queue, foreign_queue, ttl, details
from semel.handlers
where app = $1
order by name

-- name: forget
with brake as (delete from semel.brakes where app = $1 and handler = $2)
delete from semel.handlers where app = $1 and name = $2

-- name: by_index
-- Only a plain index scan marks the entries that done records left, so that the next one skips them.
set local enable_bitmapscan = off;
set local enable_seqscan = off;
set local jit = off

-- name: counts
select handler,
    count(*) filter (where state = 'running'),
    count(*) filter (where state = 'waiting'),
    count(*) filter (where state = 'dead'),
    count(*) filter (where state = 'waiting' and due_at is null)
from (
    select handler, state, due_at from semel.records
    where app = $1 and owner is not null
        and (envelope is not null or owner in (select id from semel.workers))
    union all
    select handler, state, due_at from semel.records where app = $1 and state = 'waiting'
    union all
    select handler, state, due_at from semel.records where app = $1 and state = 'dead'
) unfinished
group by handler
