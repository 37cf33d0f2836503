-- name: publish
insert into semel_outbox (app, topic, message_id, envelope, created_at, due_at, order_key)
values (?, ?, ?, ?, ?, ?, ?)

-- name: cancel
delete from semel_outbox indexed by semel_outbox_timers
where app = ? and message_id = ? and timer_at is not null

-- name: finish
-- The fence.
update semel_records
set state = 'done', owner = null, token = null, changed_at = ?, expires_at = ?,
    attempts = attempts + 1, due_at = null, deferred_at = null, error = null, envelope = null,
    lane = null, place = null
where key = ? and token = ?
