-- name: shared
local claimant = request.claimant
local held = {}
for _, token in ipairs(claimant and claimant.held or {}) do held[token] = true end

local function is_abandoned(owner, token)
  local reply_was_lost = owner == claimant.worker and token < claimant.token and not held[token]
  return reply_was_lost or not is_live(owner)
end

-- Claims a record that is waiting or abandoned.
local function own(record)
  if record.exposed and record.owner and record.owner ~= claimant.worker then
    record.crashes = record.crashes + 1
  end
  enter(record, 'running')
  record.owner, record.token, record.exposed = claimant.worker, claimant.token, record.crashes == 0
  save(record)
  -- In the order of `Claim`'s fields, with false for what is missing: a nil would end the list.
  return {
    record.key, record.token, record.handler, record.message_id or false, record.content or false,
    record.life, record.attempts, record.crashes, now - (record.deferred_at or now),
    read_field(body(record), 'envelope') or false, read_field(body(record), 'history') or false,
    record.ordering_key or false,
  }
end

-- name: claim
local function create(arrival)
  save({
    key = arrival.key, handler = arrival.handler, message_id = arrival.message_id,
    content = arrival.content, life = claimant.token, changed_at = now, attempts = 0, crashes = 0,
    state = 'running', owner = claimant.worker, token = claimant.token, exposed = true,
  })
end

return each(function(arrival)
  local record, lingers = load(arrival.key)
  if lingers then call('DEL', body(arrival)) end
  if not record then
    create(arrival)
    return 'new'
  end
  local seen = refusal(arrival, record, record.owner and is_abandoned(record.owner, record.token))
  if seen == 'running' then hand_over(record, arrival.envelope) end
  if seen then return seen end
  if conflicts(arrival, record) then record.content = arrival.content end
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
    if not is_live(owner) and call('EXISTS', handed) == 0 then
      -- What else it ran, the broker brings back.
      call('SREM', prefix .. 'owners:' .. handler, owner)
      call('UNLINK', index_of('claimed', handler, owner))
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
  record.exposed = request.exposed
  save(record)
end)

-- name: reschedule
return each(function(park)
  local record = fenced(park)
  if not record then return false end
  enter(record, park.reason and 'dead' or 'waiting')
  if park.leaves_ordering_key then leave_lane(record) end
  record.due_at = not park.reason and now + park.delay or nil
  record.deferred_at = park.deferred and (record.deferred_at or now) or nil
  record.topic, record.reason, record.error = park.topic, park.reason, park.error
  record.attempts, record.crashes = park.attempts, park.crashes
  if not record.size then put_envelope(record, park.envelope) end
  if park.history then
    call('HSET', body(record), 'history', park.history)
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
  record.steps = steps_of(record)
  return record
end)
