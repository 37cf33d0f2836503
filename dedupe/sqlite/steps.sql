-- name: still_held
-- On the main file, as is the next.
select 1 from semel_records where key = :key and token = :token

-- name: still_dead
select 1 from semel_records
where key = :key and state = 'dead' and changed_at = :died_at and envelope = :envelope

-- name: find
select name, input, key, token, began_at, ended_at, result
from semel_steps
where (record, life, name) = (?, ?, ?)

-- name: open
insert into semel_steps (record, life, token, name, input, key, began_at)
values (:record, :life, :token, :name, :input, :key, :now)
on conflict (record, life, name) do update
set ended_at = case when token = :token then ended_at else coalesce(ended_at, :now) end
returning name, input, key, token, began_at, ended_at, result

-- name: renew
update semel_steps
set token = :token, ended_at = null
where (record, life, name) = (:record, :life, :name) and result is null

-- name: finish
insert into semel_steps (record, life, name, input, key, token, began_at, ended_at, result)
values (:record, :life, :name, :input, :key, :token, :began_at, :now, :result)
on conflict (record, life, name) do update
set result = coalesce(result, :result),
    ended_at = case when result is null then :now else ended_at end
returning result

-- name: end
update semel_steps
set ended_at = coalesce(ended_at, :now)
where (record, life, name, token) = (:record, :life, :name, :token) and result is null

-- name: clear
delete from semel_steps
where (record, life, name, token) = (:record, :life, :name, :token) and result is null

-- name: delete
delete from semel_steps where (record, life, name) = (?, ?, ?)

-- name: add
insert into semel_steps (record, life, name, input, key, token, began_at, ended_at, result)
values (:record, :life, :name, :input, :key, :token, :began_at, :ended_at, :result)
