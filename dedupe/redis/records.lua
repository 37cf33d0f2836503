-- name: shared
local claimant = request.claimant
local held = {}
for _, token in ipairs(claimant and claimant.held or {}) do held[token] = true end

local function is_abandoned(owner, token)
  local reply_was_lost = owner == claimant.worker and token < claimant.token and not held[token]
  return reply_was_lost or not is_live(owner)
end

-- In the order of `Claim`'s fields, with false for what is missing: a nil would end the list.
local function as_claim(record, token)
  return {
    record.key, token, record.handler, record.message_id or false, record.content or false,
    record.life, record.attempts, record.crashes, now - (record.deferred_at or now),
    read_field(body(record), 'envelope') or false, read_field(body(record), 'history') or false,
    record.ordering_key or false,
  }
end

-- Claims a record that is waiting or abandoned.
local function own(record)
  if record.crash_counts and record.owner and record.owner ~= claimant.worker then
    record.crashes = record.crashes + 1
  end
  enter(record, 'running')
  record.owner, record.token = claimant.worker, claimant.token
  record.crash_counts = record.crashes == 0
  save(record)
  return as_claim(record, record.token)
end

-- The owner's records that have no envelope. Clears away any that someone has deleted by hand.
local function claimed_by(handler, owner)
  local index, records = index_of('claimed', handler, owner), {}
  for _, key in ipairs(call('SMEMBERS', index)) do
    local record = listed(index, key)
    if record then records[#records + 1] = record else call('SREM', index, key) end
  end
  return records
end

local function change_owner(record, owner)
  unlist(record)
  record.owner = owner
  save(record)
end

local claim = request.claim

local function logged(record, name)
  local packed = read_field(body(record), 'step:' .. name)
  return packed and unpack_all(packed)
end

local function delete_step(record, name)
  call('HDEL', body(record), 'step:' .. name)
end

-- The claim's record in whatever state, unless it has expired since.
local function same_life()
  local record = load(claim.key)
  if record and record.life == request.life then return record end
end

local function append(incoming)
  local queue = incoming.ordering_key and index_of('lane', incoming.handler, incoming.ordering_key)
  local length = queue and call('RPUSH', queue, incoming.key) or 1
  local record = {
    key = incoming.key, handler = incoming.handler, message_id = incoming.message_id,
    content = incoming.content, life = now, changed_at = now, attempts = 0, crashes = 0,
    state = 'waiting', ordering_key = incoming.ordering_key, due_at = length == 1 and now or nil,
  }
  put_envelope(record, incoming.envelope)
  save(record)
end

local function enqueue(incoming)
  local record, lingers = load(incoming.key)
  if lingers then call('DEL', body(incoming)) end
  if not record then return append(incoming) end
  local refused = refusal(incoming, record, false)
  if refused == 'running' then hand_over(record, incoming.envelope) end
  return refused
end

-- name: claim
local function create(incoming)
  save({
    key = incoming.key, handler = incoming.handler, message_id = incoming.message_id,
    content = incoming.content, life = claimant.token, changed_at = now, attempts = 0, crashes = 0,
    state = 'running', owner = claimant.worker, token = claimant.token, crash_counts = true,
  })
end

return each(function(incoming)
  local record, lingers = load(incoming.key)
  if lingers then call('DEL', body(incoming)) end
  if not record then
    create(incoming)
    return 'new'
  end
  local abandoned = record.owner and is_abandoned(record.owner, record.token)
  local refused = refusal(incoming, record, abandoned)
  if refused == 'running' then hand_over(record, incoming.envelope) end
  if refused then return refused end
  if conflicts(incoming, record) then record.content = incoming.content end
  return own(record)
end)

-- name: take
-- `abandoned` and `due` each give entries, as pairs of index and key.
local function add_entries(entries, index, keys)
  for _, key in ipairs(keys) do entries[#entries + 1] = { index, key } end
  return entries
end

local function lost_replies(handed)
  -- Leaves out this claimant's own claims: one `take` may need several calls.
  local below = '(' .. digits(claimant.token)
  local earlier = call('ZRANGE', handed, '-inf', below, 'BYSCORE', 'WITHSCORES')
  local keys = {}
  for i = 1, #earlier, 2 do
    if is_abandoned(claimant.worker, tonumber(earlier[i + 1])) then keys[#keys + 1] = earlier[i] end
  end
  return keys
end

local function abandoned(handler, room)
  local entries = {}
  for _, owner in ipairs(call('SMEMBERS', prefix .. 'owners:' .. handler)) do
    local handed = index_of('handed', handler, owner)
    if not is_live(owner) and call('EXISTS', handed, index_of('claimed', handler, owner)) == 0 then
      call('SREM', prefix .. 'owners:' .. handler, owner)
    elseif owner == claimant.worker then
      add_entries(entries, handed, lost_replies(handed))
    elseif not is_live(owner) then
      add_entries(entries, handed, call('ZRANGE', handed, 0, room - 1))
    end
  end
  return entries
end

local function due(handler, room)
  local waiting, latest = prefix .. 'waiting:' .. handler, digits(now + request.ahead)
  local keys = call('ZRANGE', waiting, '-inf', latest, 'BYSCORE', 'LIMIT', 0, room)
  return add_entries({}, waiting, keys)
end

-- The entry's record. If someone has deleted that or its envelope by hand, clears away the rest.
local function runnable(index, key)
  local record = listed(index, key)
  if not record then
    call('ZREM', index, key)
  elseif call('HEXISTS', body(record), 'envelope') == 0 then
    make_done(record, 0)
    save(record)
  else
    return record
  end
end

-- Returns pairs of due time and claim, and whether another call may find more.
local MOST = 500
local taken, more = {}, false
for handler, room in pairs(request.room) do
  for _, choose in ipairs({ abandoned, due }) do
    for _, entry in ipairs(room > 0 and choose(handler, math.min(room, MOST + 1)) or {}) do
      if room == 0 then break end
      if #taken == MOST or has_read_enough() then return { taken, true } end
      local record = runnable(unpack(entry))
      if record then
        local since = choose == due and record.due_at or 0
        taken[#taken + 1] = { since, own(record) }
        room = room - 1
      else
        more = true
      end
    end
  end
end
return { taken, more }

-- name: count_crashes
return each(function(claim)
  local record = fenced(claim)
  if not record then return end
  record.crash_counts = request.counts
  save(record)
end)

-- name: reschedule
return each(function(reschedule)
  local record = fenced(reschedule)
  if not record then return false end
  enter(record, reschedule.reason and 'dead' or 'waiting')
  if reschedule.leaves_ordering_key then leave_ordering_key(record) end
  record.due_at = not reschedule.reason and now + reschedule.delay or nil
  record.deferred_at = reschedule.deferred and (record.deferred_at or now) or nil
  record.topic, record.reason, record.error = reschedule.topic, reschedule.reason, reschedule.error
  record.attempts, record.crashes = reschedule.attempts, reschedule.crashes
  record.cause = reschedule.cause
  if not record.size then put_envelope(record, reschedule.envelope) end
  if reschedule.history then
    call('HSET', body(record), 'history', reschedule.history)
  else
    call('HDEL', body(record), 'history')
  end
  save(record)
  return true
end)

-- name: find
-- flags: no-writes
return each(function(key)
  local record = load(key)
  if not record then return end
  record.envelope = read_field(body(record), 'envelope')
  record.history = read_field(body(record), 'history')
  record.steps, record.cause = steps_of(record), nil
  return record
end)

-- name: disown
-- flags: allow-oom
for _, handler in ipairs(call('SMEMBERS', prefix .. 'indexed')) do
  for _, record in ipairs(claimed_by(handler, claimant.worker)) do
    if record.token < claimant.token and not held[record.token] then
      record.crash_counts = false
      change_owner(record, 'disowned')
    end
  end
end

-- name: orphans
-- flags: allow-oom
local orphans = {}
for _, owner in ipairs(call('SMEMBERS', prefix .. 'owners:' .. request.handler)) do
  if owner == 'aborted' or owner ~= 'dismissed' and not is_live(owner) then
    for _, record in ipairs(claimed_by(request.handler, owner)) do
      orphans[#orphans + 1] = record
    end
  end
end
return orphans

-- name: dismiss
-- flags: allow-oom
return each(function(orphan)
  local record = load(orphan.key)
  if not record or record.owner ~= orphan.owner or record.size then return false end
  change_owner(record, 'dismissed')
  return true
end)

-- name: enqueue
return each(enqueue)

-- name: bookmarks
-- flags: no-writes
local stored, bookmarks = call('HGETALL', prefix .. 'schedules'), {}
for i = 1, #stored, 2 do bookmarks[#bookmarks + 1] = { stored[i], unpack_all(stored[i + 1]) } end
return { bookmarks, now }

-- name: swap_bookmark
local stored = call('HGET', prefix .. 'schedules', request.handler)
if request.version ~= (stored and unpack_all(stored) or 0) + 1 then return false end
call('HSET', prefix .. 'schedules', request.handler, pack(request.version, request.data))
if request.tick then enqueue(request.tick) end
return true

-- name: behind
-- flags: no-writes
local claims = {}
for _, first in ipairs(request.firsts) do
  local front, room = fenced(first), math.min(request.each, request.most - #claims)
  local queue = front and front.ordering_key and index_of('lane', front.handler, front.ordering_key)
  for _, key in ipairs(queue and call('LRANGE', queue, 1, room) or {}) do
    local record = load(key)
    if not (record and record.size) then break end -- someone has deleted it by hand
    if record.state ~= 'waiting' then break end -- aborted
    if bytes_read + record.size > request.bytes then return claims end
    claims[#claims + 1] = as_claim(record, first.token)
  end
end
return claims

-- name: blocked
-- flags: no-writes
-- One stretch of the index, and where the next starts, if there is one to look at.
local STRETCH = 500
local keys = call('ZRANGE', prefix .. 'holds', request.start, '+', 'BYLEX', 'LIMIT', 0, STRETCH)
local blocked = {}
for _, key in ipairs(keys) do
  local first = listed(prefix .. 'holds', key)
  if first then
    local length = call('LLEN', index_of('lane', first.handler, first.ordering_key))
    blocked[#blocked + 1] = { length - 1, first }
  end
end
return { #keys == STRETCH and '(' .. keys[STRETCH], blocked }

-- name: first
-- flags: no-writes
local key = call('LINDEX', index_of('lane', request.handler, request.ordering_key), '0')
return key and load(key)

-- name: open
local record = fenced(claim)
if not record then return false end
local step = logged(record, request.name) or {
  name = request.name, input = request.input, key = request.key,
  token = claim.token, began_at = now,
}
if step.token ~= claim.token then step.ended_at = step.ended_at or now end
put_step(record, step)
return { step, now }

-- name: renew
local record = fenced(claim)
if not record then return false end
local step = logged(record, request.name)
if step and not step.result then
  step.token, step.ended_at = claim.token, nil
  put_step(record, step)
end
return true

-- name: finish
-- flags: allow-oom
-- The call has been made, so its result is worth going over the memory limit.
local record = same_life()
if not record then return request.result end
local step = logged(record, request.intent.name) or request.intent
if not step.result then
  step.result, step.ended_at = request.result, now
  put_step(record, step)
  save(record) -- the body may be new, and must expire with a record that is done
end
return step.result

-- name: abandon
-- flags: allow-oom
local record = same_life()
local step = record and logged(record, request.name)
if not step or step.result or step.token ~= claim.token then return end
if request.clear then
  delete_step(record, step.name)
else
  step.ended_at = step.ended_at or now
  put_step(record, step)
end

-- name: resolve
local record = still_dead(request.dead_letter)
if not record then return false end
local step, read = logged(record, request.name) or {}, request.read or {}
for _, field in ipairs({ 'input', 'key', 'token', 'began_at', 'ended_at', 'result' }) do
  if step[field] ~= read[field] then return false end
end
if request.step then
  put_step(record, request.step)
else
  delete_step(record, request.name)
end
return true
