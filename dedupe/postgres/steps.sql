-- FOR SHARE keeps a takeover out until the intent is committed, so the next owner will see it.

-- name: open
with claim as (select key, life, token from semel.records where key = $1 and token = $2 for share)
insert into semel.steps as s (record, life, token, name, input, key)
select key, life, token, $3, $4, $5 from claim
on conflict (record, life, name) do update
set ended_at = case when s.token = $2 then s.ended_at else coalesce(s.ended_at, now()) end
returning now(), name, input, key, token, began_at, ended_at, result

-- name: renew
with claim as (
    select key, life from semel.records where key = $1 and token = $2 for share
), renewed as (
    update semel.steps s
    set token = $2, ended_at = null
    from claim
    where (s.record, s.life, s.name) = (claim.key, claim.life, $3) and s.result is null
)
select from claim

-- name: finish
insert into semel.steps as s (record, life, name, input, key, token, began_at, ended_at, result)
values ($1, $2, $3, $4, $5, $6, $7, now(), $8)
on conflict (record, life, name) do update
set result = coalesce(s.result, $8),
    ended_at = case when s.result is null then now() else s.ended_at end
returning result

-- name: end
update semel.steps
set ended_at = coalesce(ended_at, now())
where (record, life, name, token) = ($1, $2, $3, $4) and result is null

-- name: clear
delete from semel.steps where (record, life, name, token) = ($1, $2, $3, $4) and result is null

-- name: still_dead
select from semel.records
where key = $1 and state = 'dead' and changed_at = $2 and envelope = $3
for update

-- name: lock
-- A worker that has lost its claim may still log a result.
select name, input, key, token, began_at, ended_at, result
from semel.steps
where (record, life, name) = ($1, $2, $3)
for update

-- name: delete
delete from semel.steps where (record, life, name) = ($1, $2, $3)

-- name: add
insert into semel.steps (record, life, name, input, key, token, began_at, ended_at, result)
values ($1, $2, $3, $4, $5, $6, $7, $8, $9)
