-- name: enter
-- The cursor is that of `begin_for_handler`. By the name, others end the transaction of a dead worker, and
-- by the lock, this worker ends it after a timeout. Both work behind a pooler.
declare semel_guard cursor with hold for select semel.refuse_commit();
set local application_name = '{session_name}';
select pg_advisory_xact_lock_shared({tag})

-- name: leave
-- Only a warning tells that the commit's wait for a standby was cancelled.
set local client_min_messages = warning;
close semel_guard

-- name: whereabouts
select extract(epoch from pg_postmaster_start_time()) || ' ' || current_database()

-- name: clear
with records as (
    delete from semel.records where app = $1 returning key
), steps as (
    delete from semel.steps where record in (select key from records)
)
delete from semel.outbox where app in ($1, $2)

-- name: take_outbox
delete from semel.outbox where app in ($1, $2)
returning id, topic, message_id, envelope, extract(epoch from due_at - created_at)::float8, order_key
