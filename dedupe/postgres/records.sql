-- Statements that lock several records do so in key order, so that they cannot deadlock.

-- name: abandoned
(owner = $1 and token < $2 and token <> all($3::bigint[])
    or not exists (select from semel.workers where id = owner))

-- name: create
-- Creates the absent records, and returns the rest as this statement's snapshot shows them.
-- A commit shows before the synchronous standby has it, if its wait was cancelled or the server has
-- restarted. A duplicate of it may be acknowledged only after a later write has been confirmed, so
-- a batch that inserts nothing takes a row lock, which is one. Other answers all lock their rows.
with asked as (
    select * from unnest($4::bytea[], $5::text[], $6::bytea[], $7::bytea[])
        as asked (key, handler, message_id, content)
), created as (
    insert into semel.records (key, app, handler, message_id, content, life, state, owner, token)
    select key, $1, handler, message_id, content, $3, 'running', $2, $3 from asked order by key
    on conflict (key) do nothing
    returning key
), replicated as (
    select from semel.records
    where current_setting('synchronous_standby_names') <> '' and not exists (select from created)
        and key = any($4::bytea[]) and state <> 'running'
    limit 1
    for key share
)
select asked.key, r.state, r.content
from asked
left join semel.records r on r.key = asked.key and coalesce(r.expires_at > now(), true)
where asked.key not in (select key from created) and (select count(*) from replicated) >= 0

-- name: lock
select key from semel.records where key = any($1::bytea[]) order by key for update

-- name: judge
-- Separate from `lock`: a statement that waited would not see a worker that joined meanwhile.
select key, coalesce(expires_at <= now(), false) as expired, state, content,
    {abandoned} as abandoned, envelope is not null as has_envelope
from semel.records
where key = any($4::bytea[])

-- name: set_content
update semel.records r
set content = request.content
from unnest($1::bytea[], $2::bytea[]) as request (key, content)
where r.key = request.key

-- name: delete
delete from semel.records where key = any($1::bytea[])

-- name: hand_over
update semel.records r
set envelope = copy.envelope
from unnest($1::bytea[], $2::bytea[]) as copy (key, envelope)
where r.key = copy.key and r.envelope is null

-- name: choose
-- While any old transaction is open, the indexes keep an entry for each record that has been
-- through here. With $8, the scans pass over those.
select key
from unnest($5::text[], $6::integer[]) as room (handler, size),
lateral (
    select key from (
        select key from semel.records r
        where app = $4 and handler = room.handler and token is not null and envelope is not null
            and $8::double precision is null and {abandoned}
            -- The lock may find a new owner, who joined too late for this statement to see.
            and owner = (select owner from semel.records where key = r.key)
        limit room.size
        for update skip locked
    ) abandoned
    union all
    select key from (
        select key from semel.records
        where app = $4 and handler = room.handler and state = 'waiting'
            and due_at <= now() + $7::double precision * interval '1 second'
            and due_at >= coalesce(now() - $8 * interval '1 second', '-infinity')
        order by due_at
        limit room.size
        for update skip locked
    ) due
    limit room.size
) chosen

-- name: own
-- For an array of keys whose records are locked, and are waiting or abandoned.
with owned as (
    update semel.records
    set state = 'running', owner = $1, token = $2, changed_at = now(),
        due_at = case when state = 'waiting' then due_at end,
        deaths = deaths + (exposed and coalesce(owner <> $1, false))::integer,
        exposed = deaths = 0 and not (exposed and coalesce(owner <> $1, false))
    where key = any({keys})
    returning *
)
select key, token, handler, message_id, content, life, attempts, deaths as crashes, envelope,
    history, lane as ordering_key,
    coalesce(extract(epoch from now() - deferred_at), 0)::double precision as deferred_for
from owned
order by due_at nulls first

-- name: count_crashes
update semel.records r
set exposed = $3
from unnest($1::bytea[], $2::bigint[]) as claim (key, token)
where r.key = claim.key and r.token = claim.token

-- name: reschedule
update semel.records r
set state = case when given.reason is null then 'waiting' else 'dead' end,
    owner = null, token = null, changed_at = now(),
    due_at = case when given.reason is null then now() + given.delay * interval '1 second' end,
    deferred_at = case when given.deferred then coalesce(r.deferred_at, now()) end,
    envelope = coalesce(r.envelope, given.envelope),
    topic = given.topic, attempts = given.attempts, deaths = given.deaths, history = given.history,
    error = given.error, reason = given.reason, cause = given.cause, cause_at = now(),
    lane = case when not $13 then r.lane end, place = case when not $13 then r.place end
from unnest(
    $1::bytea[], $2::bigint[], $3::text[], $4::bytea[], $5::integer[], $6::integer[], $7::bytea[],
    $8::text[], $9::text[], $10::double precision[], $11::boolean[], $12::text[]
) as given (
    key, token, topic, envelope, attempts, deaths, history, error, reason, delay, deferred, cause
)
where r.key = given.key and r.token = given.token
returning r.key, given.token

-- name: find
select key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes,
    topic, reason, error, owner, due_at, expires_at, coalesce(length(envelope), 0) as size,
    envelope, history, lane as ordering_key
from unnest($2::bytea[]) with ordinality as asked (key, number)
join semel.records using (key)
where app = $1 and coalesce(expires_at > now(), true)
order by number

-- name: find_steps
select record, life, name, input, key, token, began_at, ended_at, result
from semel.steps
where record = any($1::bytea[])
order by began_at, name

-- name: purge
with purged as (
    delete from semel.records
    where key = any(array(
        select key from semel.records
        where app = $1 and expires_at <= now()
        order by expires_at
        limit $2
        for update skip locked
    ))
    returning key
), with_steps as (
    delete from semel.steps where record = any(array(select key from purged))
)
select count(*) from purged
