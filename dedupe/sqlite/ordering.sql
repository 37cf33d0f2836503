-- name: last_place
select max(place) from semel_records indexed by semel_records_lanes
where app = ? and handler = ? and lane = ?

-- name: append
insert into semel_records (
    app, handler, lane, key, message_id, content, envelope, life, changed_at, place, due_at, state
)
values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'waiting')
on conflict (key) do nothing

-- name: judge
select state, content, expires_at <= :now from semel_records where key = :key

-- name: delete
delete from semel_records where key = :key

-- name: hand_over
update semel_records set envelope = :envelope where key = :key and envelope is null

-- name: move_up
update semel_records
set due_at = ?
where rowid = (
    select rowid from semel_records indexed by semel_records_lanes
    where app = ? and handler = ? and lane = ?
    order by place
    limit 1
)

-- name: fields
key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes,
    topic, reason, error, owner, due_at, length(envelope) as size, lane as ordering_key

-- name: blocked
select {fields}, (
    select max(place) from semel_records indexed by semel_records_lanes
    where app = :app and handler = head.handler and lane = head.lane
) - place as behind
from semel_records head
where rowid in (
    select rowid from semel_records indexed by semel_records_dead
    where app = :app and state = 'dead' and lane is not null
    union all
    select rowid from semel_records indexed by semel_records_waiting
    where app = :app and state = 'waiting' and due_at is not null
        and lane is not null and error is not null
)
order by behind desc, changed_at
limit :limit

-- name: head
select {fields}
from semel_records indexed by semel_records_lanes
where app = :app and handler = :handler and lane = :ordering_key
order by place
limit 1
