create index semel_steps_in_doubt on semel_steps (record)
    where coalesce(substr(result, 1, 1), x'21') = x'21';  -- no result, or one that starts with !

insert into semel_migrations (number, oldest_semel) values (3, '0.1.0');
