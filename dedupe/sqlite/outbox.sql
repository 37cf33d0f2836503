-- name: addition
insert into semel_outbox (app, topic, message_id, envelope, created_at, due_at)
values ($1, $2, $3, $4, $5, $6)

-- name: newest
-- The last id that was given out, even if its message has gone.
select coalesce(max(seq), 0) from sqlite_sequence where name = :table

-- name: any_due
select 1 from semel_outbox where app = :app and due_at <= :now limit 1

-- name: take
update semel_outbox
set due_at = :due_at
where id in (
    select id from semel_outbox where app = :app and due_at <= :now order by due_at, id limit :limit
)
returning id, topic, message_id, created_at, due_at, refusals, error, envelope

-- name: remove
delete from semel_outbox where id = ? and app = ?

-- name: refuse
update semel_outbox set refusals = refusals + 1, error = ?, due_at = ? where id = ?

-- name: hurry
update semel_outbox set due_at = :now where app = :app and refusals > 0 and due_at > :now

-- name: page
select id, topic, message_id, created_at, due_at, refusals, error
from semel_outbox not indexed
where app = :app and id > :after
order by id
limit :limit

-- name: counts
select count(*) as size, count(*) filter (where refusals > 0) as refused, min(created_at) as oldest
from semel_outbox
where app = :app
