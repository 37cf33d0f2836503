-- name: publish
insert into semel.outbox (app, topic, message_id, envelope, order_key, due_at)
select app, topic, message_id, envelope, order_key,
    greatest(statement_timestamp() + delay * interval '1 second', at)
from unnest(
    $1::text[], $2::text[], $3::bytea[], $4::bytea[], $5::text[], $6::double precision[],
    $7::timestamptz[]
) as outgoing (app, topic, message_id, envelope, order_key, delay, at)

-- name: cancel
delete from semel.outbox
where app = $1 and timer_at is not null
    and sha256(message_id) = any(array(select sha256(unnest($2::bytea[]))))

-- name: finish
-- The fence, defined in migrations/. It comes last in a transaction, so a record is locked only
-- while its commit is flushed.
select key, token from semel.finish($1, $2, $3, insist => false)

-- name: finish_all
-- Raises unless every claim holds, as `finish` does when it is given none. So COMMIT can follow.
select key
from (select key, count(*) over () as held from semel.finish($1, $2, $3, insist => true)) done
where case
    when held = cardinality($1) then true
    else exists (select from semel.finish(null, null, null, insist => true))
end

-- name: finish_one
-- With its values written in, since a text of several statements can have no parameters.
select from semel.finish(
    array[decode('{key}', 'hex')], array[{token}], array[{ttl}::double precision], insist => true
);

-- name: reset
-- What a handler may have left in its session. RESET ALL spares the role.
reset all;
reset role;
discard temp;
close all;
select set_config('client_min_messages', 'warning', false)
where current_setting('client_min_messages') = 'error';
set application_name = '{session_name}';
