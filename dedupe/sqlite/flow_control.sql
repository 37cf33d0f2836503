-- name: read
select handler, version, paused, failures, open_until, next_run from semel_brakes where app = :app

-- name: swap
replace into semel_brakes (app, handler, version, paused, failures, open_until, next_run)
select :app, :handler, :version, :paused, :failures, :open_until, :next_run
where :version = 1 + coalesce(
    (select version from semel_brakes where app = :app and handler = :handler), 0
)
returning 1
