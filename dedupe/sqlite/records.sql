-- INDEXED BY keeps a query away from the done records, whatever the statistics say.

-- name: workers
-- On the side file.
select json_group_array(id) from semel_workers

-- name: abandoned
(owner = :worker and token < :token and token not in (select value from json_each(:held))
    or owner not in (select value from json_each(:workers)))

-- name: create
insert into semel_records (
    key, handler, message_id, content, app, owner, token, life, changed_at, state
)
values (?, ?, ?, ?, ?, ?, ?, ?, ?, 'running')
on conflict (key) do nothing

-- name: judge
select rowid, expires_at <= :now, state, content, case when state = 'running' then {abandoned} end,
    envelope is not null
from semel_records
where key = :key

-- name: set_content
update semel_records set content = ? where rowid = ?

-- name: delete
delete from semel_records where key = :key

-- name: hand_over
update semel_records set envelope = :envelope where key = :key and envelope is null

-- name: choose
select rowid, 0 as due_at from semel_records indexed by semel_records_handed
where app = :app and handler = :handler and token is not null and envelope is not null
    and {abandoned}
union all
select * from (
    select rowid, due_at from semel_records indexed by semel_records_waiting
    where app = :app and handler = :handler and state = 'waiting' and due_at <= :now + :ahead * 1e6
    order by due_at
    limit :size
)
limit :size

-- name: own
-- For records that are waiting or abandoned. After the rowid come the fields of a claim.
update semel_records
set state = 'running', owner = :worker, token = :token, changed_at = :now,
    deaths = deaths + (exposed and coalesce(owner <> :worker, false)),
    exposed = deaths = 0 and not (exposed and coalesce(owner <> :worker, false))
where rowid in (select value from json_each(:rowids))
returning rowid, key, token, handler, message_id, content, life, attempts, deaths,
    coalesce(:now - deferred_at, 0) / 1e6, envelope, history, lane

-- name: count_crashes
update semel_records set exposed = ? where key = ? and token = ?

-- name: exempt
-- This and the next two are on the side file.
insert into semel_excuses values (?, ?) on conflict do nothing

-- name: exemptions
select record, token from semel_excuses

-- name: drop_exemption
delete from semel_excuses where record = ? and token = ?

-- name: reschedule
update semel_records
set state = case when :reason is null then 'waiting' else 'dead' end,
    owner = null, token = null, changed_at = :now,
    due_at = case when :reason is null then :due_at end,
    deferred_at = case when :deferred then coalesce(deferred_at, :now) end,
    envelope = coalesce(envelope, :envelope),
    topic = :topic, attempts = :attempts, deaths = :crashes, history = :history, error = :error,
    reason = :reason, cause = :cause, cause_at = :now,
    lane = iif(:leaves_ordering_key, null, lane),
    place = iif(:leaves_ordering_key, null, place)
where key = :key and token = :token

-- name: find
select key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes,
    topic, reason, error, owner, due_at, expires_at, coalesce(length(envelope), 0) as size,
    envelope, history, lane as ordering_key
from semel_records
where key = ? and app = ? and coalesce(expires_at > ?, true)

-- name: find_steps
-- On the side file.
select name, input, key, token, began_at, ended_at, result
from semel_steps
where record = ? and life = ?
order by began_at, name

-- name: any_expired
select 1 from semel_records indexed by semel_records_expiring
where app = :app and expires_at <= :now
limit 1

-- name: purge
delete from semel_records
where rowid in (
    select rowid from semel_records indexed by semel_records_expiring
    where app = :app and expires_at <= :now
    order by expires_at
    limit :limit
)
returning key

-- name: purge_steps
-- On the side file.
delete from semel_steps where record = ?

-- name: last_place
select max(place) from semel_records indexed by semel_records_lanes
where app = ? and handler = ? and lane = ?

-- name: append
insert into semel_records (
    app, handler, lane, key, message_id, content, envelope, life, changed_at, place, due_at, state
)
values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'waiting')
on conflict (key) do nothing

-- name: judge_to_enqueue
select state, content, expires_at <= :now from semel_records where key = :key

-- name: behind
-- One that is aborted comes without a token.
select r.key, iif(r.state = 'waiting', first.token, null) as token, r.handler, r.message_id,
    r.content, r.life, r.envelope, r.lane as ordering_key
from semel_records first
cross join semel_records r indexed by semel_records_lanes
where first.key = ? and first.token = ?
    and r.app = first.app and r.handler = first.handler and r.lane = first.lane
    and r.place > first.place
order by r.place
limit ?

-- name: promote
update semel_records
set state = 'running', changed_at = ?1, token = ?5,
    owner = (select owner from semel_records where key = ?2)
where key = ?4 and life = ?6 and state = 'waiting' and due_at is null
    and exists (select 1 from semel_records where key = ?2 and token = ?3)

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
    where app = :app and handler = first.handler and lane = first.lane
) - place as behind
from semel_records first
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

-- name: first
select {fields}
from semel_records indexed by semel_records_lanes
where app = :app and handler = :handler and lane = :ordering_key
order by place
limit 1
