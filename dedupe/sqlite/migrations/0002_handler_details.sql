alter table semel_handlers add column details blob not null default x'';

insert into semel_migrations (number, oldest_semel) values (2, '0.1.0');
