-- A worker that has died keeps its row for a while, under another id and app.
alter table semel.workers
    add column gone_at timestamptz,
    add column held text;  -- JSON: the number of its claims by handler

insert into semel.migrations (number, oldest_semel) values (4, '0.1.0');
