-- name: locked
for update

-- name: and_drop_steps
with changed as (
    {change}
), dropped as (
    delete from semel.steps where record = any(array(select key from changed))
)
select key from changed

-- name: drop_stale_steps
delete from semel.steps s where {is_stale}
