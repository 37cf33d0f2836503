-- The first three parameters are the fields of a `Backend`.

-- name: is_its_own
-- A process id may have been used again. Behind a pooler, a transaction holds a lock that names it.
(pid = $1 and backend_start <= $2 or $1::integer is null and pid in (
    select pid from pg_locks
    where locktype = 'advisory' and (classid::bigint << 32 | objid::bigint) = $3
))

-- name: waits_for_client
coalesce(wait_event in ('ClientRead', 'ClientWrite'), false)

-- name: is_served
-- COPY may rightly wait for the handler's own source or sink. Behind a pooler, a statement outside
-- a transaction has no known backend, so any older one of this process may be it.
select exists (
    select from pg_stat_activity
    where (not {waits_for_client} or state = 'active' and query ~* '^\s*copy\M') and (
        {is_its_own}
        or $1 is null and $3 is null and application_name = current_setting('application_name')
            and xact_start < now() - $4::double precision * interval '1 second'
    )
)

-- name: end_orphan
-- Whether it was still there. Not a COMMIT that waits for a standby, which would then show
-- although the standby may lack it.
select case when wait_event = 'SyncRep' then true else pg_terminate_backend(pid) end
from pg_stat_activity
where {is_its_own}
