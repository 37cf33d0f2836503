-- Records are looked up by exact place, which passes none of the index entries that others left.

-- name: lock
-- A statement of its own, since one that waits keeps the snapshot it began with. The settings end
-- a worker that stalls with the lock, and keep to the indexes however small the table once was.
select current_setting('transaction_isolation'),
    set_config('idle_in_transaction_session_timeout', $3, true),
    set_config('enable_seqscan', 'off', true),
    set_config('jit', 'off', true),
    count(case when $2 then pg_advisory_xact_lock(id) else pg_advisory_xact_lock_shared(id) end)
from unnest($1::bigint[]) as id

-- name: judge
select key, state, content, coalesce(expires_at <= statement_timestamp(), false) as expired
from semel.records
where key = any($1::bytea[])
order by key
for update

-- name: delete
delete from semel.records where key = any($1::bytea[])

-- name: hand_over
update semel.records r
set envelope = copy.envelope
from unnest($1::bytea[], $2::bytea[]) as copy (key, envelope)
where r.key = copy.key and r.envelope is null

-- name: append
-- An empty ordering key starts at the clock's microseconds, above all its earlier places.
with requests as (
    select *, row_number() over (partition by lane order by number) as rank, (
        select place from semel.records
        where app = $1 and handler = $2 and lane = request.lane
        order by place desc
        limit 1
    ) as last_place
    from unnest($3::bytea[], $4::bytea[], $5::bytea[], $6::bytea[], $7::text[])
        with ordinality as request (key, message_id, content, envelope, lane, number)
), clock as (
    select (extract(epoch from statement_timestamp()) * 1e6)::bigint as microseconds
)
insert into semel.records (
    key, app, handler, message_id, content, envelope, life, state, lane, place, due_at
)
select key, $1, $2, message_id, content, envelope, microseconds, 'waiting', lane,
    case when lane is not null then coalesce(last_place, microseconds) + rank end,
    case when lane is null or last_place is null and rank = 1 then statement_timestamp() end
from requests, clock
order by key

-- name: behind
select key, token, handler, message_id, content, life, envelope, lane as ordering_key
from (
    select *, sum(length(envelope)) over (order by number, place) as bytes,
        bool_and(state = 'waiting') over (partition by number order by place) as is_unbroken
    from (
        select number, claim.token, follower.*
        from unnest($1::bytea[], $2::bigint[]) with ordinality as claim (key, token, number),
        lateral (
            select app, handler, lane, place from semel.records
            where key = claim.key and token = claim.token
            limit 1
        ) first,
        lateral (
            select key, handler, message_id, content, life, envelope, lane, place, state
            from semel.records
            where app = first.app and handler = first.handler and lane = first.lane
                and place > first.place
            order by place
            limit $3
        ) follower
        order by number, place
        limit $4
    ) chosen
) weighed
where bytes <= $5 and is_unbroken
order by number, place

-- name: promote
-- The state is not named, or the planner could walk the index of all waiting records.
update semel.records r
set state = 'running', owner = (select owner from semel.records where key = $1),
    token = follower.token, changed_at = statement_timestamp()
from unnest($2::bytea[], $3::bigint[], $4::bigint[]) as follower (key, token, life)
where r.key = follower.key and r.life = follower.life
    and r.state not in ('running', 'done', 'dead') and r.due_at is null

-- name: leave
-- Around an update that takes first records out of their ordering keys. The rest of the statement
-- sees them as they were before it.
with gone as (
    {update}
), moved_up as (
    update semel.records
    set due_at = statement_timestamp()
    where key = any(array(
        select (
            select key from semel.records
            where app = first.app and handler = first.handler and lane = first.lane
                and place = first.place + 1
        )
        from semel.records first
        where key = any(array(select key from gone))
        except select key from gone
    ))
)
select * from gone

-- name: fields
key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes,
    topic, reason, error, owner, due_at, length(envelope) as size, lane as ordering_key

-- name: blocked
select {fields}, (
    select max(place) from semel.records
    where app = $1 and handler = first.handler and lane = first.lane
) - place as behind
from (
    select * from semel.records where app = $1 and state = 'dead' and place is not null
    union all
    select * from semel.records
    where app = $1 and state = 'waiting' and due_at is not null
        and place is not null and error is not null
) first
order by behind desc, changed_at
limit $2

-- name: first
select {fields}
from semel.records
where app = $1 and handler = $2 and lane = $3
order by place
limit 1
