-- The statements on unfinished records that PostgreSQL and SQLite share. Each store's roles.sql has
-- the parts in braces.

-- name: unfinished
key, handler, message_id, content, life, state, changed_at, attempts, deaths as crashes, topic,
    error, owner, due_at, coalesce(length(envelope), 0) as size, lane as ordering_key

-- name: wanted
coalesce(topic = $3, true)
    and ($4 = '' or {position}(error, $4) > 0
        or $7 and {position}(lower(error {bytewise}), lower($4 {bytewise})) > 0)
    and coalesce(changed_at >= $5, true) and coalesce(changed_at <= $6, true)

-- name: claims
from semel.records {by_running}
where app = $1 and owner is not null and (owner <> 'dismissed' or envelope is not null)

-- name: running
select {unfinished} {claims} and coalesce(handler = $2, true) and {wanted}
order by changed_at, key

-- name: claim_counts
select handler, owner, count(*) as count {claims} group by handler, owner

-- name: waiting_handlers
-- One step in the index for each handler, however many records it has.
with recursive names (handler) as (
    select ''
    union all
    select (
        select r.handler from semel.records r {by_waiting}
        where app = $1 and state = 'waiting' and r.handler > names.handler
        order by r.handler
        limit 1
    )
    from names
    where handler is not null
)
select handler from names where handler <> ''

-- name: waiting_after
from semel.records {by_waiting}
where app = $1 and handler = $2 and state = 'waiting' and {wanted}
    and due_at >= $8 and (due_at > $8 or key > $9)

-- name: waiting_page
-- The index has no key. Without the page's last time as a bound, PostgreSQL would sort all waiting
-- records whenever its statistics say that there are few, as they do just after a burst.
select {unfinished} {waiting_after}
    and due_at <= (
        select max(due_at) from (select due_at {waiting_after} order by due_at limit $10) page
    )
order by due_at, key
limit $10

-- name: behind_page
select {unfinished}, place from semel.records {by_ordering_key}
where app = $1 and handler = $2 and lane is not null and (lane, place) > ($8, $9)
    and (state = 'waiting' and due_at is null) is true and {wanted}
order by lane, place
limit $10

-- name: make_due
update semel.records set due_at = {now}
where key = $1 and (state = 'waiting' and changed_at = $2 and due_at > {now}) is true
returning 1

-- name: revoke
update semel.records
set state = 'running', owner = 'aborted', token = -1, changed_at = {now}
where key = $1 and life = $2 and (
    state = 'waiting' and (content is not null or lane is null)
    or state = 'running' and content is not null and token >= 0
) is true

-- name: aborted
select {unfinished} from semel.records {by_handed}
where app = $1 and token is not null and envelope is not null and token < 0

-- name: holders
-- Those of the records that a claim may still cover. One behind another has no token.
select key, token from semel.records
where key {among_keys} and (token is not null or state = 'waiting' and due_at is null) is true
