-- Every script starts with this. An app's keys, after its prefix:
--
--   record:KEY            string  a record's small fields, packed; a done one expires by itself
--   body:KEY              hash    its envelope, history and steps, if any; expires with the record
--   claimed:HANDLER:OWNER set     running records without an envelope
--   handed:HANDLER:OWNER  zset    running records with one, by token
--   waiting:HANDLER       zset    waiting records, by due time
--   behind:HANDLER        set     those that have none, as they are not first in their ordering key
--   lane:HANDLER:KEY      list    the records of an ordering key, in order
--   holds                 zset    first records that are dead, or wait after an error, by key
--   dead, dead:HANDLER    zset    dead letters, in the order of their members: time, then key
--   unresolved            zset    as `dead`, those that may have a step to resolve
--   unresolved:mark       string  the member of `dead` up to which that is complete: 0.1.0 omits it
--   owners:HANDLER        set     who may have running records
--   indexed               set     the handlers that may have any of these indexes
--   message:ID            hash    a message in the outbox
--   outbox, outbox:*              the indexes of those messages, which outbox.lua describes
--   workers, gone         hash    the live workers and those that died lately, packed, by id
--   handlers              hash    packed, by name
--   brakes                hash    flow controls, packed, by handler
--   schedules             hash    bookmarks, packed, by handler

local call, pack, unpack_all = redis.call, cmsgpack.pack, cmsgpack.unpack
local prefix = KEYS[1]
local request = unpack_all(ARGV[1])
local clock = call('TIME')
local now = clock[1] * 1000000 + clock[2]

-- Lua's own conversion keeps 14 digits, which spoils times and tokens.
local function digits(number)
  return string.format('%d', number)
end

-- Digits that sort as text the way they do as numbers.
local function padded(number)
  return string.format('%018d', number)
end

-- Bounded work ------------------------------------------------------------------------------------

local bytes_read = 0

local function read_field(hash, field)
  local value = call('HGET', hash, field)
  bytes_read = bytes_read + (value and #value or 0)
  return value or nil
end

local function has_read_enough()
  return bytes_read > 1048576
end

-- Answers the request's items in order. The caller asks again for any that are left.
local function each(answer)
  local answers = {}
  for place, item in ipairs({ unpack_all(ARGV[2]) }) do
    answers[place] = answer(item) or false
    if has_read_enough() then break end
  end
  return answers
end

-- The next members of a sorted set after a pair of score and member, which may have left it. Also
-- the pair to go on from, unless these are the last. It searches by halves, as scores may be equal.
local function stretch_after(index, after, size)
  local low, high = 0, call('ZCARD', index)
  while low < high do
    local rank = math.floor((low + high) / 2)
    local member, score = unpack(call('ZRANGE', index, rank, rank, 'WITHSCORES'))
    local is_later = tonumber(score) > after[1] or tonumber(score) == after[1] and member > after[2]
    if is_later then high = rank else low = rank + 1 end
  end
  local members = call('ZRANGE', index, low, low + size - 1)
  local last = members[size]
  return members, last and { tonumber(call('ZSCORE', index, last)), last } or false
end

-- Workers -----------------------------------------------------------------------------------------

local liveness = {}

local function is_live(worker)
  if liveness[worker] == nil then
    liveness[worker] = call('HEXISTS', prefix .. 'workers', worker) == 1
  end
  return liveness[worker]
end

-- Steps -------------------------------------------------------------------------------------------

local function body(record)
  return prefix .. 'body:' .. record.key
end

local function put_step(record, step)
  call('HSET', body(record), 'step:' .. step.name, pack(step))
end

local function steps_of(record)
  local steps = {}
  for _, field in ipairs(call('HKEYS', body(record))) do
    if field:sub(1, 5) == 'step:' then
      steps[#steps + 1] = unpack_all(read_field(body(record), field))
    end
  end
  return steps
end

local function is_unresolved(record)
  if record.reason == 'step-changed' then return true end
  for _, step in ipairs(steps_of(record)) do
    if not step.result or step.result:sub(1, 1) == '!' then return true end
  end
end

-- Indexes -----------------------------------------------------------------------------------------

-- The length keeps the name unambiguous, whatever characters a handler's holds.
local function index_of(kind, handler, name)
  return prefix .. kind .. ':' .. #handler .. ':' .. handler .. ':' .. name
end

local function dead_member(record)
  return padded(record.changed_at) .. record.key
end

-- Calls `visit(index, score, member)` wherever the record is listed. A set has no score.
local function listings(record, visit)
  if record.state == 'running' and record.size then
    visit(index_of('handed', record.handler, record.owner), digits(record.token), record.key)
  elseif record.state == 'running' then
    visit(index_of('claimed', record.handler, record.owner), nil, record.key)
  elseif record.state == 'waiting' and record.due_at then
    visit(prefix .. 'waiting:' .. record.handler, digits(record.due_at), record.key)
  elseif record.state == 'waiting' then
    visit(prefix .. 'behind:' .. record.handler, nil, record.key)
  elseif record.state == 'dead' then
    local member = dead_member(record)
    visit(prefix .. 'dead', '0', member)
    visit(prefix .. 'dead:' .. record.handler, '0', member)
  end
  local has_failed = record.state == 'dead' or record.state == 'waiting' and record.error
  if record.ordering_key and has_failed then
    visit(prefix .. 'holds', '0', record.key)
  end
end

local function add_listing(index, score, member)
  if score then call('ZADD', index, score, member) else call('SADD', index, member) end
end

local function remove_listing(index, score, member)
  call(score and 'ZREM' or 'SREM', index, member)
end

-- Must come before any change to a field that `listings` reads.
local function unlist(record)
  listings(record, remove_listing)
  if record.state == 'dead' then call('ZREM', prefix .. 'unresolved', dead_member(record)) end
end

-- The first members of `dead` that come after the mark.
local function unexamined(limit)
  local mark = call('GET', prefix .. 'unresolved:mark')
  return call('ZRANGE', prefix .. 'dead', mark and '(' .. mark or '-', '+', 'BYLEX', 'LIMIT', 0, limit)
end

local function list_if_unresolved(record)
  if is_unresolved(record) then call('ZADD', prefix .. 'unresolved', '0', dead_member(record)) end
end

local last_handler, last_owner

local function list(record)
  listings(record, add_listing)
  if record.state == 'dead' then
    list_if_unresolved(record)
    local member = dead_member(record)
    if unexamined(1)[1] == member then call('SET', prefix .. 'unresolved:mark', member) end
  end
  if record.handler == last_handler and record.owner == last_owner then return end
  last_handler, last_owner = record.handler, record.owner
  call('SADD', prefix .. 'indexed', record.handler)
  if record.owner then call('SADD', prefix .. 'owners:' .. record.handler, record.owner) end
end

-- Records -----------------------------------------------------------------------------------------

-- Fields are stored by position, which keeps a done record small. New ones go at the end.
-- `size` is the envelope's length, and is nil exactly when there is no envelope.
local function encode(r)
  local packed = pack(
    r.state, r.handler, r.message_id, r.content, r.life, r.changed_at, r.expires_at, r.attempts,
    r.crashes, r.owner, r.token, r.crash_counts, r.due_at, r.deferred_at, r.topic, r.reason,
    r.error, r.size
  )
  return (r.ordering_key or r.cause) and packed .. pack(r.ordering_key, r.cause) or packed
end

local function decode(key, packed)
  local state, handler, message_id, content, life, changed_at, expires_at, attempts, crashes, owner,
    token, crash_counts, due_at, deferred_at, topic, reason, error, size,
    ordering_key, cause = unpack_all(packed)
  return {
    key = key, state = state, handler = handler, message_id = message_id, content = content,
    life = life, changed_at = changed_at, expires_at = expires_at, attempts = attempts,
    crashes = crashes, owner = owner, token = token, crash_counts = crash_counts, due_at = due_at,
    deferred_at = deferred_at, topic = topic, reason = reason, error = error, size = size,
    ordering_key = ordering_key, cause = cause,
  }
end

local function is_expired(record)
  return record.expires_at and record.expires_at <= now
end

-- The record if it counts. If not, also whether the server has yet to delete it.
local function load(key)
  local packed = call('GET', prefix .. 'record:' .. key)
  if not packed then return nil, false end
  local record = decode(key, packed)
  if is_expired(record) then return nil, true end
  return record
end

local function save(record)
  local name = prefix .. 'record:' .. record.key
  if is_expired(record) then
    call('DEL', name, body(record))
  elseif record.expires_at then
    local deadline = digits(math.ceil(record.expires_at / 1000))
    call('SET', name, encode(record), 'PXAT', deadline)
    call('PEXPIREAT', body(record), deadline)
  else
    call('SET', name, encode(record))
    list(record)
  end
end

-- The record that a member of an index stands for. There is none if someone has deleted it by hand,
-- even if a new record has its key by now.
local function listed(index, member, key)
  local record, is_listed = load(key or member), false
  if not record then return end
  listings(record, function(its_index, _, its_member)
    is_listed = is_listed or its_index == index and its_member == member
  end)
  if is_listed then return record end
end

-- The claim's record, if it is still running under the claim's token.
local function fenced(claim)
  local record = load(claim.key)
  if record and record.token == claim.token then return record end
end

-- The dead letter's record, if it has stayed dead since it was read, with any envelope that was read.
local function still_dead(dead_letter)
  local record, envelope = load(dead_letter.key), dead_letter.envelope
  if not record or record.state ~= 'dead' or record.changed_at ~= dead_letter.died_at then return end
  if not envelope or read_field(body(record), 'envelope') == envelope then return record end
end

-- Begins a transition, and uses up the token. `save` completes it.
local function enter(record, state)
  unlist(record)
  record.state, record.changed_at, record.owner, record.token = state, now, nil, nil
  record.cause = nil
end

local function put_envelope(record, envelope)
  call('HSET', body(record), 'envelope', envelope)
  record.size = #envelope
end

-- This and the next are as in model.py.
local function conflicts(incoming, record)
  local content, other = record.content, incoming.content
  if incoming.ignores_conflict or not (content and other) then return false end
  return content ~= other and content:byte(1) == other:byte(1)
end

-- Why an unexpired record keeps the incoming message from claiming it, if it does.
local function refusal(incoming, record, abandoned)
  if abandoned and not record.size then return end
  if conflicts(incoming, record) then return 'conflict' end
  if record.state ~= 'running' then return 'duplicate' end
  if not abandoned then return 'running' end
end

-- Gives a running record the envelope of a copy, unless it holds one.
local function hand_over(record, envelope)
  if record.size or envelope == '' then return end
  unlist(record)
  put_envelope(record, envelope)
  save(record)
end

-- For a record that has just entered a state. If it was first in its order, the next becomes due.
local function leave_ordering_key(record)
  if not record.ordering_key then return end
  local queue = index_of('lane', record.handler, record.ordering_key)
  record.ordering_key = nil
  call('LPOP', queue)
  local key = call('LINDEX', queue, '0')
  local first = key and load(key)
  if not first then return end
  unlist(first)
  first.due_at = now
  save(first)
end

local function make_done(record, ttl)
  enter(record, 'done')
  leave_ordering_key(record)
  if record.size then call('HDEL', body(record), 'envelope') end
  record.expires_at, record.size = ttl and now + ttl, nil
end
