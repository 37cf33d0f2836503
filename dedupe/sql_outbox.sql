-- The outbox's statements that PostgreSQL and SQLite share. Each store's roles.sql has the others.
-- In most, $1 is the app and $2 its name for ordered messages.

-- name: queued
id, topic, message_id, created_at, nullif(due_at, {never}) as due_at, refusals, error, timer_at,
    order_key

-- name: unsent
-- All but the timers whose time has not come, without reading those.
select * from semel.outbox where app = $1 and due_at <= {now}
union all
select * from semel.outbox {by_taken} where app = $1 and {was_taken} and (due_at > {now}) is true
union all
select * from semel.outbox where app = $2

-- name: is_first
-- The >= leaves the index by key as the only way to answer. Without the || '', SQLite would read that
-- index from its start within a RETURNING clause.
id = (
    select id from semel.outbox first {by_key}
    where app = semel.outbox.app || '' and order_key >= semel.outbox.order_key || ''
    order by order_key, id
    limit 1
)

-- name: take
-- A message that stands behind another comes without its envelope.
update semel.outbox
set due_at = {now} + $4 * {microsecond}
where id {in}(
    select id from (
        select * from (
            select id, due_at from semel.outbox where app = $1 and due_at <= {now}
            order by due_at, id limit $3 {unless_locked}
        ) plain
        union all
        select * from (
            select id, due_at from semel.outbox where app = $2 and due_at <= {now}
            order by due_at, id limit $3 {unless_locked}
        ) ordered
    ) due
    order by due_at, id
    limit $3
){end_in}
returning {queued}, case when order_key is null or {is_first} then envelope end as envelope

-- name: set_aside
-- For this and the next two, $1 is either name, and $2 holds ids.
-- The message ahead may have gone since these were taken.
update semel.outbox
set due_at = case when {is_first} then created_at else {never} end
where {chosen}

-- name: move_up
-- Where a key has no message left, this finds the first of the next key, which is due anyway.
update semel.outbox
set due_at = created_at
where (due_at = {never}) is true and id {in}(
    select (
        select id from semel.outbox {by_key}
        where app = $1 and order_key >= leaving.order_key and id not in ({ids})
        order by order_key, id
        limit 1
    )
    from semel.outbox leaving
    where {chosen}
){end_in}

-- name: remove
delete from semel.outbox where {chosen} returning 1

-- name: refuse
update semel.outbox
set refusals = refusals + 1, error = $2, due_at = {now} + $3 * {microsecond}
where id = $1

-- name: hurry
update semel.outbox set due_at = {now}
where id {in}(
    select id from semel.outbox {by_taken}
    where app in ($1, $2) and {was_taken} and refusals > 0 and (due_at > {now}) is true
    {unless_locked}
){end_in}

-- name: free_keys
-- A key's first message is still set aside if the one ahead of it was deleted by hand.
update semel.outbox set due_at = created_at
where (due_at = {never}) is true and id {in}(
    select min(id) from semel.outbox {by_key}
    where app = $1 and order_key is not null
    group by order_key
){end_in}

-- name: cancel
delete from semel.outbox {by_timer}
where app = $1 and timer_at is not null and {digest}(message_id) = {digest}($2)

-- name: outbox_page
select {queued} from semel.outbox {by_id} where app in ($1, $2) and id > $3 order by id limit $4

-- name: refused_page
select {queued} from semel.outbox {by_taken}
where app in ($1, $2) and {was_taken} and refusals > 0 and id > $3
order by id
limit $4

-- name: clock
select {now} as now

-- name: timer_page
select {queued} from semel.outbox o
where app = $1 and (o.due_at, id) > ($2, $3) and (o.due_at = timer_at) is true
order by o.due_at, id
limit $4

-- name: find_queued
select {queued}, envelope
from (
    select * from ({unsent}) unsent where message_id = $3 and timer_at is null
    union all
    select * from semel.outbox {by_timer}
    where app = $1 and timer_at is not null and {digest}(message_id) = {digest}($3)
) found
order by id

-- name: outbox_counts
select count(*) as size, count(*) filter (where refusals > 0) as refused,
    min(coalesce(timer_at, created_at)) as oldest,
    count(*) filter (where due_at = {never} and refusals = 0) as behind,
    (
        select count(*) from (
            select 1 from semel.outbox
            where app = $1 and due_at > {now} and (due_at = timer_at) is true
            order by due_at
            limit $3
        ) pending
    ) as timers
from ({unsent}) unsent
