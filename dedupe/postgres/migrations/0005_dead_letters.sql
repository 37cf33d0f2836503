-- A cause counts while cause_at equals changed_at, since workers of 0.1.0 write neither.
alter table semel.records add column cause text, add column cause_at timestamptz;

create index records_changed_steps on semel.records (app) where reason = 'step-changed';
create index steps_in_doubt on semel.steps (record) where coalesce(substr(result, 1, 1), '!') = '!';

insert into semel.migrations (number, oldest_semel) values (5, '0.1.0');
