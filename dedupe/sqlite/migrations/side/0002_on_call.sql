-- A worker that has died keeps its row for a while, under another id and app.
alter table semel_workers add column gone_at integer;
alter table semel_workers add column held text;  -- JSON: the number of its claims by handler

-- Aborts that have yet to reach their records, since a handler's transaction may hold the main file.
create table semel_aborts (
    record blob not null,
    life   integer not null,
    primary key (record, life)
);

insert into semel_migrations (number, oldest_semel) values (2, '0.1.0');
