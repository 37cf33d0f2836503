-- name: create_guard
-- While this holds a row with no parent, SQLite refuses to commit.
create temp table commit_guard (
    id integer primary key,
    parent integer references commit_guard deferrable initially deferred
)

-- name: set_guard
insert into temp.commit_guard values (1, 0)

-- name: lift_guard
delete from temp.commit_guard where id = 1

-- name: whereabouts
select file from pragma_database_list where name = 'main'

-- name: clear_records
delete from semel_records where app = ?

-- name: clear_outbox
delete from semel_outbox where app in (?, ?)

-- name: take_outbox
delete from semel_outbox where app in (?, ?)
returning id, topic, message_id, envelope, (due_at - created_at) / 1e6, order_key
