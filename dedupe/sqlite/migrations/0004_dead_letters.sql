-- A cause counts while cause_at equals changed_at, since workers of 0.1.0 write neither.
alter table semel_records add column cause text;
alter table semel_records add column cause_at integer;

-- The new columns stand after the envelope, so they are read from the index.
drop index semel_records_dead;
create index semel_records_dead on semel_records (app, changed_at, key, handler, cause, cause_at)
    where state = 'dead';
create index semel_records_changed_steps on semel_records (app) where reason = 'step-changed';

insert into semel_migrations (number, oldest_semel) values (4, '0.1.0');
