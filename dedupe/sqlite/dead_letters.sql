-- name: add
insert into semel_records (
    key, app, state, handler, message_id, content, life, changed_at, attempts, deaths, topic,
    reason, error, envelope, history
)
values (
    :key, :app, 'dead', :handler, :message_id, :content, :life, coalesce(:changed_at, :now),
    :attempts, :crashes, :topic, :reason, :error, :envelope, :history
)
on conflict (key) do update
set state = 'dead', expires_at = null, message_id = :message_id, content = :content, life = :life,
    changed_at = excluded.changed_at, attempts = :attempts, deaths = :crashes, topic = :topic,
    reason = :reason, error = :error, envelope = :envelope, history = :history
where state = 'done' and (reason = 'discarded' or expires_at <= :now)

-- name: delete_steps
-- On the side file, as is the next.
delete from semel_steps where record = ?

-- name: add_step
insert into semel_steps (record, life, name, input, key, token, began_at, ended_at, result)
values (:record, :life, :name, :input, :key, :token, :began_at, :ended_at, :result)

-- name: matching
-- On both files.
from semel_records r indexed by semel_records_dead
where app = :app and state = 'dead'
    and (:handler is null or handler = :handler)
    and (:topic is null or topic = :topic)
    and (:reason is null or reason = :reason)
    and (:error is null or instr(error, :error) > 0)
    and (:whole_error is null or error = :whole_error)
    and (:message_id is null or message_id = :message_id)
    and (:since is null or changed_at >= :since)
    and changed_at <= coalesce(:until, 1e18)
    and (not :unresolved or reason = 'step-changed' or exists (
        select 1 from semel_steps
        where record = r.key and life = r.life
            and (result is null or substr(result, 1, 1) = cast('!' as blob))
    ))

-- name: page
select key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes,
    topic, reason, error, length(envelope) as size, lane as ordering_key
{matching}
    and (changed_at, key) > (coalesce(:at, :since, 0), :key)
order by changed_at, key
limit :limit

-- name: summary
select handler, reason, error, count(*) as count, min(changed_at) as first, max(changed_at) as last
{matching}
group by handler, reason, error
order by count(*) desc, min(changed_at)

-- name: replay
update semel_records
set state = 'waiting', changed_at = :now, due_at = :now, attempts = 0, deaths = 0, reason = null
where key = :key and state = 'dead' and changed_at = :died_at

-- name: edit
update semel_records
set envelope = :envelope
where key = :key and state = 'dead' and changed_at = :died_at and envelope = :before

-- name: unchanged
select 1 from semel_records
where key = :key and state = 'dead' and changed_at = :died_at and envelope = :before

-- name: history
select history from semel_records where key = ? and coalesce(expires_at > ?, true)

-- name: mark_moved
update semel_records
set state = 'done', changed_at = :now, reason = 'replayed', envelope = null,
    expires_at = :expires_at
where key = :key

-- name: write_note
insert into semel_records (
    key, app, handler, message_id, history, life, state, reason, changed_at, expires_at
)
values (:key, :app, :handler, :message_id, :after, 0, 'done', 'replayed', :now, :expires_at)
on conflict (key) do update set history = :after, changed_at = :now, expires_at = :expires_at

-- name: discard
update semel_records
set state = 'done', changed_at = :now, reason = 'discarded', envelope = null,
    expires_at = :expires_at, lane = null, place = null
where key = :key and state = 'dead' and changed_at = :died_at
