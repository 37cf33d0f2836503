-- name: add
insert into semel.records as r (
    key, app, state, handler, message_id, content, life, changed_at, attempts, deaths, topic,
    reason, error, envelope, history
)
select distinct on (key) key, $1, 'dead', handler, message_id, content, life,
    coalesce(changed_at, now()), attempts, deaths, topic, reason, error, envelope, history
from unnest(
    $2::bytea[], $3::text[], $4::bytea[], $5::bytea[], $6::bigint[], $7::timestamptz[],
    $8::integer[], $9::integer[], $10::text[], $11::text[], $12::text[], $13::bytea[], $14::bytea[]
) with ordinality as letter (
    key, handler, message_id, content, life, changed_at, attempts, deaths, topic, reason, error,
    envelope, history, place
)
order by key, place
on conflict (key) do update
set state = 'dead', expires_at = null, message_id = excluded.message_id,
    content = excluded.content, life = excluded.life,
    changed_at = excluded.changed_at, attempts = excluded.attempts, deaths = excluded.deaths,
    topic = excluded.topic, reason = excluded.reason, error = excluded.error,
    envelope = excluded.envelope, history = excluded.history
where r.state = 'done' and (r.reason = 'discarded' or r.expires_at <= now())
returning key

-- name: delete_steps
delete from semel.steps where record = any($1::bytea[])

-- name: add_step
insert into semel.steps (record, life, name, input, key, token, began_at, ended_at, result)
values ($1, $2, $3, $4, $5, $6, $7, $8, $9)

-- name: matching
from semel.records r
where app = $1 and state = 'dead'
    and ($2::text is null or handler = $2)
    and ($3::text is null or topic = $3)
    and ($4::text is null or reason = $4)
    and ($5::text is null or strpos(error, $5) > 0)
    and ($6::bytea is null or message_id = $6)
    and changed_at between coalesce($7::timestamptz, '-infinity')
        and coalesce($8::timestamptz, 'infinity')
    and ($9::text is null or error = $9)
    and (not $10 or reason = 'step-changed' or exists (
        select from semel.steps
        where record = r.key and life = r.life and (result is null or substr(result, 1, 1) = '!')
        offset 0  -- one look-up for each letter, never a pass over the steps of all done records
    ))

-- name: page
select key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes,
    topic, reason, error, length(envelope) as size, lane as ordering_key
{matching}
    and (changed_at, key) > (coalesce($11::timestamptz, '-infinity'), $12)
order by changed_at, key
limit $13

-- name: summary
select handler, reason, error, count(*), min(changed_at), max(changed_at)
{matching}
group by handler, reason, error
order by count(*) desc, min(changed_at)

-- name: replay
update semel.records r
set state = 'waiting', changed_at = now(), due_at = now(), attempts = 0, deaths = 0, reason = null
from unnest($1::bytea[], $2::timestamptz[]) as letter (key, died_at)
where r.key = letter.key and (r.state, r.changed_at) is not distinct from ('dead', letter.died_at)
returning 1

-- name: edit
update semel.records
set envelope = $3
where key = $1 and (state, changed_at) is not distinct from ('dead', $2::timestamptz)
    and envelope = $4
returning 1

-- name: lock_unchanged
select from semel.records
where key = $1 and (state, changed_at) is not distinct from ('dead', $2::timestamptz)
    and envelope = $3
for update

-- name: delete_expired
delete from semel.records where key = any($1::bytea[]) and expires_at <= statement_timestamp()

-- name: histories
select key, history from semel.records where key = any($1::bytea[])

-- name: mark_moved
update semel.records
set state = 'done', changed_at = now(), reason = 'replayed', envelope = null,
    expires_at = now() + $2::double precision * interval '1 second'
where key = $1

-- name: write_note
insert into semel.records (key, app, handler, message_id, history, life, state, reason, expires_at)
values ($1, $2, $3, $4, $5, 0, 'done', 'replayed', now() + $6::double precision * interval '1 second')
on conflict (key) do update
set history = excluded.history, changed_at = now(), expires_at = excluded.expires_at

-- name: discard
update semel.records r
set state = 'done', changed_at = now(), reason = 'discarded', envelope = null,
    expires_at = now() + $3::double precision * interval '1 second', lane = null, place = null
from unnest($1::bytea[], $2::timestamptz[]) as letter (key, died_at)
where r.key = letter.key and (r.state, r.changed_at) is not distinct from ('dead', letter.died_at)
returning r.key
