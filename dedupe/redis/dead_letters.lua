-- name: shared
local where, STRETCH = request.where, 1000

local function contains(text, part)
  if where.any_case then text, part = text:lower(), part:lower() end
  return text:find(part, 1, true)
end

local function matches(record)
  return (not where.handler or record.handler == where.handler)
    and (not where.reason or record.reason == where.reason)
    and (not where.topic or record.topic == where.topic)
    and (not where.message_id or record.message_id == where.message_id)
    and (not where.error or record.error and contains(record.error, where.error))
    and (not where.cause or record.cause and record.cause:sub(1, #where.cause) == where.cause)
end

-- Shows `visit` the matches in one stretch of the index, until it returns true.
-- Returns where the next stretch starts, if there is one to look at.
local function scan(visit)
  local dead = prefix .. (where.handler and 'dead:' .. where.handler or 'dead')
  local index = request.unresolved and prefix .. 'unresolved' or dead
  local members = call('ZRANGE', index, request.start, request.stop, 'BYLEX', 'LIMIT', 0, STRETCH)
  for _, member in ipairs(members) do
    local record = listed(dead, member, member:sub(19))
    if record and matches(record) and visit(record) then return false end
    if has_read_enough() then return '(' .. member end
  end
  return #members == STRETCH and '(' .. members[STRETCH]
end

-- name: add
return each(function(dead_letter)
  local record = load(dead_letter.key)
  if record and not (record.state == 'done' and record.reason == 'discarded') then return false end
  call('DEL', body(dead_letter))
  dead_letter.state, dead_letter.changed_at = 'dead', dead_letter.changed_at or now
  if dead_letter.envelope then put_envelope(dead_letter, dead_letter.envelope) end
  if dead_letter.history then call('HSET', body(dead_letter), 'history', dead_letter.history) end
  for _, step in ipairs(dead_letter.steps) do put_step(dead_letter, step) end
  save(dead_letter)
  return true
end)

-- name: page
-- flags: no-writes
local dead_letters = {}
local start = scan(function(record)
  dead_letters[#dead_letters + 1] = record
  return #dead_letters == request.limit
end)
return { start, dead_letters }

-- name: summary
-- flags: no-writes
local groups, by_name = {}, {}
local start = scan(function(record)
  local handler, reason, error = record.handler, record.reason or '', record.error or ''
  local name = pack(handler, reason, record.cause)
  local group = by_name[name]
  if group then
    group[5], group[7] = group[5] + 1, record.changed_at
    if error < group[4] then group[4] = error end
  else
    local at = record.changed_at
    by_name[name] = { handler, reason, record.cause or false, error, 1, at, at }
    groups[#groups + 1] = by_name[name]
  end
end)
return { start, groups }

-- name: set_cause
return each(function(dead_letter)
  local record = still_dead(dead_letter)
  if not record then return end
  record.cause = dead_letter.cause
  save(record)
end)

-- name: is_examined
-- flags: no-writes
return #unexamined(1) == 0

-- name: examine
-- flags: allow-oom
for _, member in ipairs(unexamined(STRETCH)) do
  local record = listed(prefix .. 'dead', member, member:sub(19))
  if record then list_if_unresolved(record) end
  call('SET', prefix .. 'unresolved:mark', member)
  if has_read_enough() then return end
end

-- name: replay
return each(function(dead_letter)
  local record = still_dead(dead_letter)
  if not record then return false end
  enter(record, 'waiting')
  record.due_at, record.attempts, record.crashes, record.reason = now, 0, 0, nil
  save(record)
  return true
end)

-- name: edit
local record = still_dead(request.dead_letter)
if not record then return false end
put_envelope(record, request.envelope)
save(record)
return true

-- name: move
local dead_letter, note = still_dead(request.dead_letter), request.note
if not dead_letter then return 'stale' end
if note and (load(note.key) and read_field(body(note), 'history')) ~= note.before then
  return 'stale'
end
for _, incoming in ipairs(request.requests) do
  if load(incoming.key) then return 'taken' end
end

-- A server that is out of memory refuses only a script's first write, and never a deletion.
save(dead_letter)

local function begin(record, state)
  call('DEL', body(record))
  record.state, record.life, record.changed_at = state, now, now
  record.attempts, record.crashes = 0, 0
end

for _, record in ipairs(request.requests) do
  begin(record, 'waiting')
  local queue = record.ordering_key and index_of('lane', record.handler, record.ordering_key)
  if not queue or call('RPUSH', queue, record.key) == 1 then record.due_at = now end
  put_envelope(record, record.envelope)
  save(record)
end
make_done(dead_letter, request.ttl)
dead_letter.reason = 'replayed'
save(dead_letter)
if note then
  begin(note, 'done')
  note.reason, note.expires_at = dead_letter.reason, dead_letter.expires_at
  call('HSET', body(note), 'history', note.after)
  save(note)
end
if request.rival then
  local rival = load(request.rival.key)
  if not rival then
    rival = request.rival
    begin(rival, 'done')
    rival.expires_at, rival.ordering_key = now, nil
  end
  if rival.expires_at and rival.expires_at < (note.expires_at or math.huge) then
    rival.expires_at = note.expires_at
    call('PERSIST', body(rival))
    save(rival)
  end
end
return 'done'

-- name: discard
-- flags: allow-oom
return each(function(dead_letter)
  local record = still_dead(dead_letter)
  if not record then return false end
  make_done(record, request.ttl)
  record.reason = 'discarded'
  save(record)
  return true
end)
