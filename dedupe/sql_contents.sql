-- What PostgreSQL and SQLite share of `Contents`. Each store's contents.sql has the rest.

-- name: sizes
select key, coalesce(length(envelope), 0) as size
from semel.records
where key > $2 and (app = $1) is true
order by key
limit $3

-- name: unsent_envelopes
select id, envelope from semel.outbox where id in ({ids}) and (app in ($1, $3)) is true

-- name: still_done
key = $1 and state = 'done' and changed_at = $2

-- name: redact_record
update semel.records set message_id = $3, topic = $4, history = $5, error = null
where {still_done}
returning key

-- name: forget_record
delete from semel.records where {still_done} returning key

-- name: in_order
app = $1 and handler = $2 and lane = $3

-- name: records_of_key
select key, changed_at from semel.records {by_ordering_key} where {in_order} order by key {locked}

-- name: withdraw_records
delete from semel.records {by_ordering_key} where {in_order} returning key

-- name: discard_record
update semel.records
set state = 'done', reason = 'erased', changed_at = {now}, expires_at = {now} + $3 * {microsecond},
    owner = null, token = null, due_at = null, deferred_at = null, envelope = null,
    lane = null, place = null
where key = $1 and life = $2 and state <> 'done'
returning 1

-- name: renumber
-- Leaves no gap between the places, and has the first record be due if it was not first before.
update semel.records as r
set place = ranked.first + ranked.rank - 1,
    due_at = coalesce(r.due_at, case when ranked.rank = 1 and r.state = 'waiting' then {now} end)
from (
    select key, min(place) over () as first, row_number() over (order by place) as rank
    from semel.records {by_ordering_key}
    where {in_order}
) as ranked
where r.key = ranked.key and (ranked.rank = 1 or r.place <> ranked.first + ranked.rank - 1)

-- name: is_stale
not exists (select 1 from semel.records r where r.key = s.record and r.life = s.life)
