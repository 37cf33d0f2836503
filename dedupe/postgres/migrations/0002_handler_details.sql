alter table semel.handlers add column details bytea not null default '';

insert into semel.migrations (number, oldest_semel) values (2, '0.1.0');
