create table semel.migrations (
    number       integer primary key,
    oldest_semel text not null,
    applied_at   timestamptz not null default now()
);

create table semel.records (
    key         bytea primary key,
    app         text not null,
    handler     text not null,
    message_id  bytea,  -- UTF-8; text would refuse NUL
    content     bytea,  -- null on a loose letter
    life        bigint not null,
    changed_at  timestamptz not null default now(),
    expires_at  timestamptz,
    state       text not null,  -- running, waiting, done or dead
    owner       text,  -- owner and token are set exactly while the record is running
    token       bigint,
    exposed     boolean not null default true,
    deaths      smallint not null default 0,
    attempts    integer not null default 0,
    due_at      timestamptz,
    deferred_at timestamptz,
    lane        text collate "C",  -- lane and place are set exactly while it stands in a lane
    place       bigint,  -- one above that of the record ahead
    topic       text,
    reason      text,
    error       text,
    envelope    bytea,
    history     bytea
);

-- No predicate here implies another, so each query has one index to choose, whatever the statistics.
create index records_running on semel.records (app) where owner is not null;
create index records_handed on semel.records (app, handler)
    where token is not null and envelope is not null;
create index records_waiting on semel.records (app, handler, due_at) where state = 'waiting';
create index records_dead on semel.records (app, changed_at, key) where state = 'dead';
create index records_expiring on semel.records (app, expires_at) where expires_at is not null;
create index records_lanes on semel.records (app, handler, lane, place) where lane is not null;

create table semel.steps (
    record   bytea not null,
    life     bigint not null,
    name     text not null,
    input    bytea,
    key      text not null,
    token    bigint not null,
    began_at timestamptz not null default now(),
    ended_at timestamptz,
    result   bytea,
    primary key (record, life, name)
);

create table semel.outbox (
    id         bigint generated always as identity primary key,
    app        text not null,
    topic      text not null,
    message_id bytea not null,
    created_at timestamptz not null default statement_timestamp(),
    due_at     timestamptz not null,
    refusals   integer not null default 0,
    error      text,
    envelope   bytea not null
);

create index outbox_due on semel.outbox (app, due_at, id);

create table semel.workers (
    id       text primary key,
    app      text not null,
    process  text not null,
    session  text not null,  -- the application_name of its connections
    host     text not null,
    pid      integer not null,
    handlers text[] not null,
    lease    double precision not null,
    seen_at  timestamptz not null default now(),
    score    bytea not null
);

create table semel.handlers (
    app           text not null,
    name          text not null,
    topics        text[] not null,
    queue         text not null,
    foreign_queue boolean not null,
    ttl           double precision,
    primary key (app, name)
);

create table semel.brakes (
    app        text not null,
    handler    text not null,
    version    bigint not null,
    paused     boolean not null,
    failures   bigint not null,
    open_until timestamptz,
    next_run   timestamptz,
    primary key (app, handler)
);

create function semel.refuse_commit() returns void language plpgsql as $$
begin
    raise exception 'only semel may commit a message''s transaction' using errcode = 'SE001';
end
$$;

-- The fence: makes records done, and returns the claims that still held. It is a function so that
-- it can `insist`: as it then raises if none did, COMMIT can follow in the same round trip.
-- The settings keep one plan, a look-up by key in the order given, however small the table once was.
create function semel.finish(keys bytea[], tokens bigint[], ttls double precision[], insist boolean)
returns table (key bytea, token bigint)
language plpgsql
set plan_cache_mode = force_generic_plan
set enable_seqscan = off
set enable_hashjoin = off
set enable_mergejoin = off
as $$
begin
    return query
    update semel.records r
    set state = 'done', owner = null, token = null, changed_at = statement_timestamp(),
        expires_at = statement_timestamp() + claim.ttl * interval '1 second',
        attempts = r.attempts + 1, due_at = null, deferred_at = null, error = null, envelope = null,
        lane = null, place = null
    from unnest(keys, tokens, ttls) as claim (key, token, ttl)
    where r.key = claim.key and r.token = claim.token
    returning claim.key, claim.token;
    if insist and not found then
        raise exception 'the claim has been lost' using errcode = 'SE002';
    end if;
end
$$;

insert into semel.migrations (number, oldest_semel) values (1, '0.1.0');
