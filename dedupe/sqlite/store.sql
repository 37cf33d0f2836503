-- name: exists
select 1 from sqlite_master where type = 'table' and name = ? collate nocase

-- name: applied
select number, oldest_semel from semel_migrations

-- name: advance_records
update semel_records
set changed_at = changed_at - :span, expires_at = expires_at - :span, due_at = due_at - :span,
    deferred_at = deferred_at - :span
where app = :app
returning key

-- name: advance_outbox
update semel_outbox
set created_at = created_at - :span, due_at = due_at - :span, timer_at = timer_at - :span
where app in (:app, :ordered)

-- name: advance_flow_controls
-- On the side file, as are the next two.
update semel_brakes set open_until = open_until - :span, next_run = next_run - :span
where app = :app

-- name: advance_gone_workers
update semel_workers set gone_at = gone_at - :span where app = :app || ' (gone)'

-- name: advance_steps
update semel_steps set began_at = began_at - :span, ended_at = ended_at - :span where record = :key
