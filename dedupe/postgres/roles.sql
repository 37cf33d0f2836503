-- name: now
now()

-- name: microsecond
interval '1 microsecond'

-- name: still_dead
key = $1 and (state, changed_at) is not distinct from ('dead', $2::timestamptz)

-- name: bytewise
collate "C"

-- name: is_in_doubt
coalesce(substr(result, 1, 1), '!') = '!'

-- name: matching
from semel.records r
where app = $1 and state = 'dead'
    and ($2::text is null or handler = $2)
    and ($3::text is null or topic = $3)
    and ($4::text is null or reason = $4)
    and ($5::text is null or strpos(error, $5) > 0
        or $10 and strpos(lower(error {bytewise}), lower($5 {bytewise})) > 0)
    and ($6::bytea is null or message_id = $6)
    and changed_at between coalesce($7::timestamptz, '-infinity')
        and coalesce($8::timestamptz, 'infinity')
    and ($9::text is null or substr({cause}, 1, length($9)) = $9)

-- name: add
insert into semel.records as r (
    key, app, state, handler, message_id, content, life, changed_at, attempts, deaths, topic,
    reason, error, envelope, history, cause, cause_at
)
select distinct on (key) key, $1, 'dead', handler, message_id, content, life,
    coalesce(changed_at, now()), attempts, deaths, topic, reason, error, envelope, history,
    cause, coalesce(changed_at, now())
from unnest(
    $2::bytea[], $3::text[], $4::bytea[], $5::bytea[], $6::bigint[], $7::timestamptz[],
    $8::integer[], $9::integer[], $10::text[], $11::text[], $12::text[], $13::bytea[],
    $14::bytea[], $15::text[]
) with ordinality as dead_letter (
    key, handler, message_id, content, life, changed_at, attempts, deaths, topic, reason, error,
    envelope, history, cause, place
)
order by key, place
on conflict (key) do update
set state = 'dead', expires_at = null, message_id = excluded.message_id,
    content = excluded.content, life = excluded.life,
    changed_at = excluded.changed_at, attempts = excluded.attempts, deaths = excluded.deaths,
    topic = excluded.topic, reason = excluded.reason, error = excluded.error,
    envelope = excluded.envelope, history = excluded.history,
    cause = excluded.cause, cause_at = excluded.cause_at
where r.state = 'done' and (r.reason = 'discarded' or r.expires_at <= now())
returning key

-- name: delete_steps
delete from semel.steps where record = any($1::bytea[])

-- name: unchanged
select from semel.records where {still_dead} and envelope = $3 for update

-- name: delete_expired
delete from semel.records where key = any($1::bytea[]) and expires_at <= statement_timestamp()

-- name: histories
select key, history from semel.records where key = any($1::bytea[])

-- name: discard
update semel.records r
set state = 'done', changed_at = now(), reason = 'discarded', envelope = null,
    expires_at = now() + $4 * {microsecond}, lane = null, place = null
from unnest($1::bytea[], $2::timestamptz[], $3::bytea[]) as dead_letter (key, died_at, envelope)
where r.key = dead_letter.key
    and (r.state, r.changed_at) is not distinct from ('dead', dead_letter.died_at)
    and coalesce(r.envelope = dead_letter.envelope, true)
returning r.key

-- name: open_step
-- FOR SHARE keeps a takeover out until the intent is committed, so the next owner will see it.
with claim as (select key, life, token from semel.records where key = $1 and token = $2 for share)
insert into semel.steps as s (record, life, token, name, input, key)
select key, life, token, $3, $4, $5 from claim
on conflict (record, life, name) do update
set ended_at = case when s.token = $2 then s.ended_at else coalesce(s.ended_at, now()) end
returning now(), name, input, key, token, began_at, ended_at, result

-- name: renew_step
with claim as (
    select key, life from semel.records where key = $1 and token = $2 for share
), renewed as (
    update semel.steps s
    set token = $2, ended_at = null
    from claim
    where (s.record, s.life, s.name) = (claim.key, claim.life, $3) and s.result is null
)
select from claim

-- name: find_step
-- A worker that has lost its claim may still log a result.
select name, input, key, token, began_at, ended_at, result
from semel.steps
where (record, life, name) = ($1, $2, $3)
for update

-- name: never
'infinity'::timestamptz

-- name: was_taken
(due_at <> coalesce(timer_at, created_at))::integer = 1

-- name: unless_locked
for update skip locked

-- name: in
= any(array

-- name: end_in
)

-- name: ids
select unnest($2::bigint[])

-- name: chosen
id = any($2::bigint[]) and (app = $1) is true

-- name: digest
sha256

-- name: by_id
-- name: by_key
-- name: by_taken
-- name: by_timer
-- name: by_running
-- name: by_handed
-- name: by_waiting
-- name: by_ordering_key

-- name: position
strpos

-- name: among_keys
= any($1::bytea[])

-- name: add_aborted_owner
-- It belongs to no app, so nobody lists or reaps it.
insert into semel.workers (id, app, process, session, host, pid, handlers, lease, score)
values ('aborted', '', '', '', '', 0, '{}', 0, '')
on conflict (id) do nothing

-- name: addition
with added as (
    insert into semel.outbox (app, topic, message_id, envelope, due_at)
    values ($1, $2, $3, $4, greatest(statement_timestamp() + make_interval(secs => $5), $6))
)
select pg_notify('semel_outbox', $7)

-- name: ordered_addition
with added as (
    insert into semel.outbox (app, topic, message_id, envelope, order_key, due_at)
    values ($1, $2, $3, $4, $5, statement_timestamp())
)
select pg_notify('semel_outbox', $6)

-- name: join
insert into semel.workers (app, id, process, host, pid, handlers, lease, score, session)
values ($1, $2, $3, $4, $5, $6, $7, $8, $9)
on conflict (id) do nothing

-- name: empty
''::bytea

-- name: held
select json_object_agg(handler, count)::text
from (select handler, count(*) from semel.records where app = $1 and owner = w.id group by 1) claims

-- name: reap
-- A process that is stopped, not gone, still holds its locks until its sessions are ended.
with dead as (
    {mark_gone}
    where app = $1 and lease <= $2 and seen_at < now() - lease * interval '1 second'
    returning id, process, host, pid, handlers, lease, seen_at, score, session
)
select dead.*, (
    select count(pg_terminate_backend(backend.pid))
    from pg_stat_activity backend
    where backend.application_name = dead.session and backend.state <> 'idle'
        and backend.usename = session_user and backend.datname = current_database()
        and backend.pid <> pg_backend_pid()
) as sessions_ended
from dead
-- A role that the login has taken may neither see nor end the login's sessions.
where set_config('role', 'none', true) is not null

-- name: forget
with flow_control as (delete from semel.brakes where app = $1 and handler = $2)
delete from semel.handlers where app = $1 and name = $2

-- name: by_index
-- Only a plain index scan marks the entries that done records left, so the next one skips them.
set local enable_bitmapscan = off;
set local enable_seqscan = off;
set local max_parallel_workers_per_gather = 0;
set local jit = off

-- name: is_orphan
envelope is null and owner not in (select id from semel.workers where id <> 'aborted')

-- name: disown
update semel.records set owner = 'disowned', exposed = false
where key = any(array(
    select key from semel.records
    where app = $1 and owner = $2 and envelope is null and token < $3 and token <> all($4::bigint[])
    for update skip locked
))

-- name: orphans
select key, handler, message_id, content, life, state, changed_at, owner
from semel.records
where app = $1 and handler = $2 and owner <> 'dismissed' and {is_orphan}
order by changed_at, key

-- name: record_counts
select handler,
    count(*) filter (where state = 'running'),
    count(*) filter (where state = 'waiting'),
    count(*) filter (where state = 'dead'),
    count(*) filter (where state = 'waiting' and due_at is null),
    count(*) filter (where state = 'orphaned'),
    count(*) filter (where state = 'aborting')
from (
    select handler,
        case when owner = 'aborted' then 'aborting' when {is_orphan} then 'orphaned' else state end
            as state,
        due_at
    from semel.records
    where app = $1 and owner is not null and (owner <> 'dismissed' or envelope is not null)
    union all
    select handler, state, due_at from semel.records where app = $1 and state = 'waiting'
    union all
    select handler, state, due_at from semel.records where app = $1 and state = 'dead'
) unfinished
group by handler
