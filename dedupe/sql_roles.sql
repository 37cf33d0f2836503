-- The statements that PostgreSQL and SQLite share. Each store's roles.sql has the others, and the
-- parts in braces. Spans of time are given in microseconds.

-- name: cause
case when cause_at = changed_at then cause end

-- name: dead_letter_columns
key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes, topic,
reason, error, length(envelope) as size, lane as ordering_key, {cause} as cause

-- name: dead_letter_page
select {dead_letter_columns}
{matching}
    and (changed_at, key) > ($11, $12)
order by changed_at, key
limit $13

-- name: summary
select handler, reason, {cause} as cause, min(error {bytewise}) as error, count(*) as count,
    min(changed_at) as first, max(changed_at) as last
{matching}
group by 1, 2, 3

-- name: set_cause
update semel.records set cause = $3, cause_at = changed_at where {still_dead} returning 1

-- name: unresolved
-- "is true" keeps the search to the keys, and off the index of all dead letters.
select {dead_letter_columns}
from semel.records
where key {in} (
    select key from semel.records where app = $1 and reason = 'step-changed'
    union all
    select record from semel.steps where {is_in_doubt}
) {end_in}
    and (app = $1 and state = 'dead' and (changed_at, key) > ($3, $4)) is true
    and handler = coalesce($2, handler)
order by changed_at, key
limit $5

-- name: replay
update semel.records
set state = 'waiting', changed_at = {now}, due_at = {now}, attempts = 0, deaths = 0, reason = null
where {still_dead} and coalesce(envelope = $3, true)
returning 1

-- name: edit
update semel.records set envelope = $4 where {still_dead} and envelope = $3 returning 1

-- name: mark_moved
update semel.records
set state = 'done', changed_at = {now}, reason = 'replayed', envelope = null,
    expires_at = {now} + $2 * {microsecond}
where key = $1

-- name: write_note
insert into semel.records (
    key, app, handler, message_id, history, life, state, reason, changed_at, expires_at
)
values ($1, $2, $3, $4, $5, 0, 'done', 'replayed', {now}, {now} + $6 * {microsecond})
on conflict (key) do update
set history = excluded.history, changed_at = excluded.changed_at, expires_at = excluded.expires_at

-- name: keep_rival
insert into semel.records as r (
    key, app, handler, message_id, content, life, state, changed_at, expires_at
)
values ($1, $2, $3, $4, $5, 0, 'done', {now}, {now} + $6 * {microsecond})
on conflict (key) do update
set expires_at = excluded.expires_at
where r.expires_at < coalesce(excluded.expires_at, r.expires_at + 1 * {microsecond})

-- name: dismiss
update semel.records set owner = 'dismissed'
where key = $1 and owner = $2 and envelope is null
returning 1

-- name: add_step
insert into semel.steps (record, life, name, input, key, token, began_at, ended_at, result)
values ($1, $2, $3, $4, $5, $6, $7, $8, $9)

-- name: delete_step
delete from semel.steps where (record, life, name) = ($1, $2, $3)

-- name: finish_step
insert into semel.steps as s (record, life, name, input, key, token, began_at, ended_at, result)
values ($1, $2, $3, $4, $5, $6, $7, {now}, $8)
on conflict (record, life, name) do update
set result = coalesce(s.result, $8),
    ended_at = case when s.result is null then {now} else s.ended_at end
returning result

-- name: end_step
update semel.steps
set ended_at = coalesce(ended_at, {now})
where (record, life, name, token) = ($1, $2, $3, $4) and result is null

-- name: clear_step
delete from semel.steps where (record, life, name, token) = ($1, $2, $3, $4) and result is null

-- name: beat
update semel.workers set seen_at = {now}, score = $2 where id = $1 returning 1

-- name: deregister
delete from semel.workers where app = $1 and process = $2

-- name: mark_gone
update semel.workers as w
set id = id || ' (gone ' || seen_at || ')', app = app || ' (gone)', gone_at = {now},
    score = {empty}, held = ({held})

-- name: process_died
{mark_gone}
where app = $1 and process = $2
returning id, process, host, pid, handlers, lease, seen_at, score

-- name: gone
select id, host, pid, handlers, seen_at, gone_at, held
from semel.workers
where app = $1 || ' (gone)' and gone_at > {now} - $2 * {microsecond}
order by gone_at desc, id
limit $3

-- name: forget_gone
delete from semel.workers where app = $1 || ' (gone)' and gone_at <= {now} - $2 * {microsecond}

-- name: members
select id, process, host, pid, handlers, lease, seen_at, score
from semel.workers
where app = $1
order by id

-- name: remember
insert into semel.handlers (app, name, topics, queue, foreign_queue, ttl, details)
values ($1, $2, $3, $4, $5, $6, $7)
on conflict (app, name) do update
set topics = $3, queue = $4, foreign_queue = $5, ttl = $6, details = $7

-- name: known
select name, topics, queue, foreign_queue as "foreign", ttl, details
from semel.handlers
where app = $1
order by name

-- name: has_due
select 1 from semel.records
where app = $1 and handler = $2 and state = 'waiting' and due_at <= {now}
order by due_at
limit 1

-- name: bookmarks
-- If none is stored, one row that holds only the time.
select clock.now, name, schedule_version as version, schedule as data
from (select {now} as now) clock
left join semel.handlers on app = $1 and schedule is not null

-- name: swap_bookmark
update semel.handlers set schedule_version = $3, schedule = $4
where app = $1 and name = $2 and schedule_version + 1 = $3
returning 1

-- name: flow_controls
-- If none is stored, one row that holds only the time.
select clock.now, handler, version, paused, failures, open_until, next_run
from (select {now} as now) clock
left join semel.brakes on app = $1

-- name: create_flow_control
insert into semel.brakes (app, handler, version, paused, failures, open_until, next_run)
values ($1, $2, $3, $4, $5, $6, $7)
on conflict (app, handler) do nothing
returning 1

-- name: swap_flow_control
update semel.brakes
set version = $3, paused = $4, failures = $5, open_until = $6, next_run = $7
where app = $1 and handler = $2 and version + 1 = $3
returning 1
