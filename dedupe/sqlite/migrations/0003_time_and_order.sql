-- A timer's own time. A relay changes only due_at.
alter table semel_outbox add column timer_at integer;
alter table semel_outbox add column order_key text;

-- A trigger, so that the delayed messages of producers on 0.1.0 are timers too.
create trigger semel_mark_timer after insert on semel_outbox when new.due_at > new.created_at
begin
    update semel_outbox set timer_at = due_at where id = new.id;
end;

-- After the trigger, since producers may go on if each statement is committed by itself.
update semel_outbox set timer_at = due_at
where timer_at is null and refusals = 0
    and due_at > (julianday('now') - julianday('1970-01-01')) * 86400e6;

create index semel_outbox_timers on semel_outbox (app, message_id) where timer_at is not null;
create index semel_outbox_keys on semel_outbox (app, order_key) where order_key is not null;
create index semel_outbox_taken on semel_outbox (app)
    where due_at <> coalesce(timer_at, created_at);

alter table semel_handlers add column schedule_version integer not null default 0;
alter table semel_handlers add column schedule blob;

insert into semel_migrations (number, oldest_semel) values (3, '0.1.0');
