alter table semel.outbox
    add column timer_at timestamptz,  -- a timer's own time; a relay changes only due_at
    add column order_key text collate "C";

-- A trigger, so that the delayed messages of producers on 0.1.0 are timers too.
create function semel.mark_timer() returns trigger language plpgsql as $$
begin
    new.timer_at = new.due_at;
    return new;
end
$$;

create trigger mark_timer before insert on semel.outbox
for each row when (new.due_at > new.created_at) execute function semel.mark_timer();

-- After the trigger, since producers may go on if each statement is committed by itself.
update semel.outbox set timer_at = due_at
where timer_at is null and refusals = 0 and due_at > now();

-- By a digest, since an index entry has a limit on its size and an id has none.
create index outbox_timers on semel.outbox (app, sha256(message_id)) where timer_at is not null;
create index outbox_keys on semel.outbox (app, order_key, id) where order_key is not null;
-- Written as an equality, which the planner takes to be rare among the timers.
create index outbox_taken on semel.outbox (app, id)
    where (due_at <> coalesce(timer_at, created_at))::integer = 1;

alter table semel.handlers
    add column schedule_version bigint not null default 0,
    add column schedule bytea;

insert into semel.migrations (number, oldest_semel) values (3, '0.1.0');
