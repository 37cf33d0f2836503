-- name: read
-- With no brakes, one row that holds only the time.
select clock.now, handler, version, paused, failures, open_until, next_run
from (select now()) clock
left join semel.brakes on app = $1

-- name: create
insert into semel.brakes (app, handler, version, paused, failures, open_until, next_run)
values ($1, $2, $3, $4, $5, $6, $7)
on conflict (app, handler) do nothing
returning 1

-- name: swap
update semel.brakes
set version = $3, paused = $4, failures = $5, open_until = $6, next_run = $7
where app = $1 and handler = $2 and version + 1 = $3
returning 1
