-- name: addition
with added as (
    insert into semel.outbox (app, topic, message_id, envelope, due_at)
    values ($1, $2, $3, $4, statement_timestamp() + make_interval(secs => $5))
)
select pg_notify('semel_outbox', $6)

-- name: take
with taken as (
    update semel.outbox
    set due_at = now() + $3::double precision * interval '1 second'
    where id = any(array(
        select id from semel.outbox
        where app = $1 and due_at <= now()
        order by due_at, id
        limit $2
        for update skip locked
    ))
    returning id, topic, message_id, created_at, due_at, refusals, error, envelope
)
select * from taken order by id

-- name: remove
delete from semel.outbox where id = any($2::bigint[]) and app = $1 returning 1

-- name: refuse
update semel.outbox o
set refusals = refusals + 1, error = refusal.error,
    due_at = now() + refusal.delay * interval '1 second'
from unnest($1::bigint[], $2::text[], $3::double precision[]) as refusal (id, error, delay)
where o.id = refusal.id

-- name: hurry
update semel.outbox set due_at = now()
where id = any(array(
    select id from semel.outbox
    where app = $1 and refusals > 0 and due_at > now()
    for update skip locked
))

-- name: page
select id, topic, message_id, created_at, due_at, refusals, error
from semel.outbox
where app = $1 and id > $2
order by id
limit $3

-- name: counts
select count(*), count(*) filter (where refusals > 0), min(created_at)
from semel.outbox
where app = $1
