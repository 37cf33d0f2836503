-- name: locked
-- name: stale_steps
-- On both files.
select distinct record, life from semel_steps s where {is_stale}

-- name: has_life
select 1 from semel_records where key = $1 and life = $2

-- name: drop_steps_of_life
-- On the side file.
delete from semel_steps where record = $1 and life = $2
