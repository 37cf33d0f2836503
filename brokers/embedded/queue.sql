-- A queue is its messages in id order and a cursor, `delivered`. Each message up to the cursor has
-- a lease. Leases have their own table, so that renewing one does not rewrite a body.
-- An ordered queue is itself leased too, to its one `reader`.

-- name: schema
create table semel_queue_format (version integer not null);

insert into semel_queue_format values (1);

create table semel_queues (
    name text primary key,
    delivered integer not null default 0,
    ready integer not null default 0,
    reader text,
    reader_expires real not null default 0
) without rowid;

create table semel_queue_bindings (
    queue text not null,
    pattern text not null,
    primary key (queue, pattern)
) without rowid;

-- With autoincrement no id returns, so none falls behind a cursor or answers to an old receipt.
create table semel_queue_messages (
    id integer primary key autoincrement,
    queue text not null,
    parcel blob not null
);

create index semel_queue_messages_in_order on semel_queue_messages (queue, id);

create table semel_queue_leases (
    id integer primary key references semel_queue_messages on delete cascade,
    queue text not null,
    owner text not null,
    expires real not null
);

create index semel_queue_leases_by_expiry on semel_queue_leases (queue, expires);

-- name: has_schema
select 1 from sqlite_master where name = 'semel_queue_format'

-- name: format
select version from semel_queue_format

-- name: queue
select delivered, ready from semel_queues where name = :queue

-- name: create_queue
insert or ignore into semel_queues (name) values (:queue)

-- name: bind
insert or ignore into semel_queue_bindings values (:queue, :pattern)

-- name: bindings
select queue, pattern from semel_queue_bindings

-- name: enqueue
insert into semel_queue_messages (queue, parcel) values (?, ?)

-- name: count_in
update semel_queues set ready = max(0, ready + :count) where name = :queue

-- name: backlog
select ready, (select count(*) from semel_queue_leases where queue = :queue)
from semel_queues where name = :queue

-- name: abandoned
select id from semel_queue_leases
where queue = :queue and (expires <= :now or (:own and owner = :owner))
order by id

-- name: unacknowledged
select id from semel_queue_leases where queue = :queue order by id

-- name: other_reader
select 1 from semel_queues where name = :queue and reader != :owner and reader_expires > :now

-- name: lease_queue
update semel_queues set reader = :owner, reader_expires = :expires where name = :queue

-- name: renew_queue
update semel_queues set reader_expires = :expires where name = :queue and reader = :owner

-- name: message
select id, parcel from semel_queue_messages where id = ?

-- name: undelivered
select id, parcel from semel_queue_messages
where queue = :queue and id > :delivered
order by id limit :count

-- name: advance
update semel_queues set delivered = :delivered, ready = ready - :count where name = :queue

-- name: lease
insert or replace into semel_queue_leases (id, queue, owner, expires) values (?, ?, ?, ?)

-- name: renew
update semel_queue_leases set expires = ? where id = ? and owner = ?

-- name: release
update semel_queue_leases set expires = 0 where queue = :queue and owner = :owner

-- name: settle
delete from semel_queue_messages where id = ?

-- name: unbind
delete from semel_queue_bindings where queue = :queue

-- name: unbind_one
delete from semel_queue_bindings where queue = ? and pattern = ?

-- name: delete_newest
delete from semel_queue_messages where id in (
    select id from semel_queue_messages where queue = :queue order by id desc limit :count
)

-- name: delete_queue
delete from semel_queues where name = :queue
