-- name: limit_waits
-- Many messages wait for a shared transaction, so none of its statements may take long.
set local lock_timeout = '3s';
set local statement_timeout = '60s';

-- name: deferred_checks
-- The statements that check a message's deferred constraints, and then put each constraint back
-- in its initial mode. Null if one that begins immediate cannot be named by itself.
select case
    when not exists (select from pg_constraint where condeferred) then '{}'
    else (
        select case when coalesce(bool_and(can_be_named), true) then array_remove(array[
            'set constraints all immediate',
            'set constraints all deferred',
            'set constraints ' || string_agg(distinct name, ', ' order by name) || ' immediate'
        ], null) end
        from (
            select format('%s.%I', connamespace::regnamespace, conname) as name,
                has_schema_privilege(connamespace, 'usage') and not exists (
                    select from pg_constraint
                    where conname = c.conname and connamespace = c.connamespace and condeferred
                ) as can_be_named
            from pg_constraint c
            where condeferrable and not condeferred and not pg_is_other_temp_schema(connamespace)
        ) initially_immediate
    )
end

-- name: confirm_checks
-- It follows the writes, whose locks keep their tables' constraints from changing any more.
select semel.refuse_commit() where ({deferred_checks}) is distinct from $1::text[]

-- name: still_held
-- A locking read, since a commit whose reply was lost may still be on its way.
select key, token from semel.records where key = any($1::bytea[]) order by key for share

-- name: begin_for_handler
-- COMMIT runs a holdable cursor's query to its end, and this one raises. Only semel closes it first.
begin read write;
declare semel_guard cursor with hold for select semel.refuse_commit()
