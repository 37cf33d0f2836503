-- name: publish
insert into semel_outbox (app, topic, message_id, envelope, created_at, due_at)
values (?, ?, ?, ?, ?, ?)

-- name: finish
-- The fence.
update semel_records
set state = 'done', owner = null, token = null, changed_at = ?, expires_at = ?,
    attempts = attempts + 1, due_at = null, deferred_at = null, error = null, envelope = null,
    lane = null, place = null
where key = ? and token = ?
