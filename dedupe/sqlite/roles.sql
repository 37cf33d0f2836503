-- Steps, workers and flow controls are in the side file.

-- name: now
:now

-- name: microsecond
1

-- name: still_dead
key = $1 and state = 'dead' and changed_at = $2

-- name: bytewise
-- name: is_in_doubt
coalesce(substr(result, 1, 1), x'21') = x'21'

-- name: matching
from semel_records r indexed by semel_records_dead
where app = $1 and state = 'dead'
    and ($2 is null or handler = $2)
    and ($3 is null or topic = $3)
    and ($4 is null or reason = $4)
    and ($5 is null or instr(error, $5) > 0 or $10 and instr(lower(error), lower($5)) > 0)
    and ($6 is null or message_id = $6)
    and ($7 is null or changed_at >= $7)
    and changed_at <= coalesce($8, 1e18)
    and ($9 is null or substr({cause}, 1, length($9)) = $9)

-- name: add
insert into semel_records (
    key, app, state, handler, message_id, content, life, changed_at, attempts, deaths, topic,
    reason, error, envelope, history, cause, cause_at
)
values (
    :key, :app, 'dead', :handler, :message_id, :content, :life, coalesce(:changed_at, :now),
    :attempts, :crashes, :topic, :reason, :error, :envelope, :history, :cause,
    coalesce(:changed_at, :now)
)
on conflict (key) do update
set state = 'dead', expires_at = null, message_id = :message_id, content = :content, life = :life,
    changed_at = excluded.changed_at, attempts = :attempts, deaths = :crashes, topic = :topic,
    reason = :reason, error = :error, envelope = :envelope, history = :history,
    cause = :cause, cause_at = excluded.cause_at
where state = 'done' and (reason = 'discarded' or expires_at <= :now)
returning 1

-- name: delete_steps
delete from semel_steps where record = $1

-- name: unchanged
select 1 from semel_records where {still_dead} and envelope = $3

-- name: history
select history from semel_records where key = $1 and coalesce(expires_at > :now, true)

-- name: discard
update semel_records
set state = 'done', changed_at = :now, reason = 'discarded', envelope = null,
    expires_at = :now + $4, lane = null, place = null
where {still_dead} and coalesce(envelope = $3, true)
returning 1

-- name: still_held
select 1 from semel_records where key = $1 and token = $2

-- name: open_step
insert into semel_steps (record, life, token, name, input, key, began_at)
values ($1, $2, $3, $4, $5, $6, :now)
on conflict (record, life, name) do update
set ended_at = case when token = $3 then ended_at else coalesce(ended_at, :now) end
returning :now as now, name, input, key, token, began_at, ended_at, result

-- name: renew_step
update semel_steps
set token = $3, ended_at = null
where (record, life, name) = ($1, $2, $4) and result is null

-- name: find_step
select name, input, key, token, began_at, ended_at, result
from semel_steps
where (record, life, name) = ($1, $2, $3)

-- name: never
9e999

-- name: was_taken
due_at <> coalesce(timer_at, created_at)

-- name: unless_locked
-- name: in
in

-- name: end_in
-- name: digest
-- name: ids
select value from json_each($2)

-- name: chosen
-- The plus keeps the search to the ids, and off the indexes by app.
id in ({ids}) and +app = $1

-- name: by_id
not indexed

-- name: by_key
indexed by semel_outbox_keys

-- name: by_taken
indexed by semel_outbox_taken

-- name: by_timer
indexed by semel_outbox_timers

-- name: by_running
indexed by semel_records_running

-- name: by_handed
indexed by semel_records_handed

-- name: by_waiting
indexed by semel_records_waiting

-- name: by_ordering_key
indexed by semel_records_lanes

-- name: position
instr

-- name: among_keys
= $1

-- name: add_aborted_owner
-- It belongs to no app, so nobody lists or reaps it.
insert into semel_workers (id, app, process, host, pid, handlers, lease, seen_at, score)
values ('aborted', '', '', '', 0, '[]', 0, :now, x'')
on conflict (id) do nothing

-- name: request_abort
insert into semel_aborts values ($1, $2) on conflict do nothing

-- name: abort_requests
select record, life from semel_aborts

-- name: drop_abort_request
delete from semel_aborts where record = $1 and life = $2

-- name: ordered_addition
insert into semel_outbox (app, topic, message_id, envelope, created_at, due_at, order_key)
values ($1, $2, $3, $4, $5, $6, $7)

-- name: addition
insert into semel_outbox (app, topic, message_id, envelope, created_at, due_at)
values ($1, $2, $3, $4, $5, $6)

-- name: newest
-- The last id that was given out, even if its message has gone.
select coalesce(max(seq), 0) as id from sqlite_sequence where name = $1

-- name: any_due
select 1 from semel_outbox where app in ($1, $2) and due_at <= :now limit 1

-- name: join
insert into semel_workers (app, id, process, host, pid, handlers, lease, score, seen_at)
values ($1, $2, $3, $4, $5, $6, $7, $8, :now)
on conflict (id) do nothing

-- name: empty
x''

-- name: held_by_owner
-- On the main file. Its answer is $3 of the statements that mark a worker as gone.
select json_group_object(owner, json(held)) as held
from (select owner, json_group_object(handler, count) as held from ({claim_counts}) group by owner)

-- name: held
select value from json_each($3) where key = w.id

-- name: silent
app = $1 and lease <= $2 and seen_at < $4 - lease * 1e6

-- name: any_silent
select 1 from semel_workers where {silent}

-- name: reap
{mark_gone}
where {silent}
returning id, process, host, pid, handlers, lease, seen_at, score

-- name: forget
delete from semel_handlers where app = $1 and name = $2

-- name: forget_flow_control
delete from semel_brakes where app = $1 and handler = $2

-- name: worker_ids
select json_group_array(id) as ids from semel_workers where id <> 'aborted'

-- name: is_orphan
envelope is null and owner not in (select value from json_each($2))

-- name: unheld
select key from semel_records indexed by semel_records_running
where app = $1 and owner = $2 and envelope is null
    and token < $3 and token not in (select value from json_each($4))

-- name: disown
update semel_records set owner = 'disowned', exposed = false where key in ({unheld})

-- name: orphans
select key, handler, message_id, content, life, state, changed_at, owner
from semel_records indexed by semel_records_running
where app = $1 and handler = $3 and owner is not null and owner <> 'dismissed' and {is_orphan}
order by changed_at, key

-- name: record_counts
select handler, sum(kind = 'running') as running, sum(kind in ('waiting', 'behind')) as waiting,
    sum(kind = 'dead') as dead, sum(kind = 'behind') as behind,
    sum(kind = 'orphaned') as orphaned, sum(kind = 'aborting') as aborting
from (
    select handler,
        iif(owner = 'aborted', 'aborting', iif({is_orphan}, 'orphaned', 'running')) as kind
    from semel_records indexed by semel_records_running
    where app = $1 and owner is not null and (owner <> 'dismissed' or envelope is not null)
    union all
    select handler, iif(due_at is null, 'behind', 'waiting')
    from semel_records indexed by semel_records_waiting
    where app = $1 and state = 'waiting'
    union all
    select handler, 'dead' from semel_records indexed by semel_records_dead
    where app = $1 and state = 'dead'
)
group by handler
