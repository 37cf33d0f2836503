-- name: limit_waits
-- Many messages wait for a shared transaction, so none of its statements may take long.
set local lock_timeout = '3s';
set local statement_timeout = '60s';

-- name: has_deferred
select exists (select from pg_trigger where tginitdeferred)

-- name: check_deferred
-- Going back by SET CONSTRAINTS would also defer those that began immediate.
savepoint checked;
set constraints all immediate;
rollback to checked;
release checked

-- name: still_held
-- A locking read, since a commit whose reply was lost may still be on its way.
select true from semel.records where key = $1 and token = $2 for share

-- name: begin_live
-- COMMIT runs a holdable cursor's query to its end, and this one raises. Only semel closes it first.
begin read write;
declare semel_guard cursor with hold for select semel.refuse_commit()
