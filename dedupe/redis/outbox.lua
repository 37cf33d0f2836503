-- name: shared
-- A message's member is its padded id. After the app's prefix and `outbox`, the indexes are:
--
--   (nothing)                      zset    plain messages and timers, by id
--   :timers, :ordered              zset    timers, and ordered messages, by id
--   :due                           zset    plain messages and timers, by when a relay may take them
--   :ordered:due                   zset    the same for the first message of each ordering key
--   :refused, :ordered:refused     set     those that the broker has refused
--   :timers:at                     zset    timers, by their own time
--   :labels                        hash    for a timer a digest of its id, else of its ordering key
--   :labelled                      zset    label and member, in the order of that text
--   :serial                        string  the last id given
--   :mark                          string  the id up to which every timer is listed as one
--
-- A worker of 0.1.0 knows only the first, :due, :refused and :serial. So it sends timers, and
-- cannot see ordered messages.
local outbox = prefix .. 'outbox'
local plain = { by_id = outbox, due = outbox .. ':due', refused = outbox .. ':refused' }
local ordered = {
  by_id = outbox .. ':ordered', due = outbox .. ':ordered:due',
  refused = outbox .. ':ordered:refused',
}
local timers, timers_at = outbox .. ':timers', outbox .. ':timers:at'
local labels, labelled = outbox .. ':labels', outbox .. ':labelled'
local STRETCH = 500

local function message(member)
  return prefix .. 'message:' .. member
end

local function timer_label(message_id)
  return 't' .. redis.sha1hex(message_id)
end

local function add_label(member, label)
  call('HSET', labels, member, label)
  call('ZADD', labelled, '0', label .. member)
end

local function with_label(label, limit)
  local found = call('ZRANGE', labelled, '[' .. label, '(' .. label .. ':', 'BYLEX', 'LIMIT', 0, limit)
  for i, entry in ipairs(found) do found[i] = entry:sub(#label + 1) end
  return found
end

-- Nil if someone has deleted the message by hand.
local function queued(member)
  local topic, message_id, created_at, refusals, error, order_key, is_timer = unpack(call(
    'HMGET', message(member), 'topic', 'message_id', 'created_at', 'refusals', 'error',
    'order_key', 'is_timer'
  ))
  if not topic then return end
  return {
    id = tonumber(member), topic = topic, message_id = message_id, error = error or nil,
    created_at = tonumber(created_at), refusals = tonumber(refusals) or 0,
    due_at = tonumber(call('ZSCORE', (order_key and ordered or plain).due, member)),
    timer_at = is_timer and tonumber(call('ZSCORE', timers_at, member)) or nil,
    order_key = order_key or nil,
  }
end

local function remove(member)
  local label = call('HGET', labels, member)
  local kind = label and label:sub(1, 1) == 'k' and ordered or plain
  call('ZREM', kind.by_id, member)
  call('ZREM', kind.due, member)
  call('SREM', kind.refused, member)
  if label then
    call('ZREM', timers, member)
    call('ZREM', timers_at, member)
    call('ZREM', labelled, label .. member)
    call('HDEL', labels, member)
  end
  local first = kind == ordered and with_label(label, 1)[1]
  if first then
    local created_at = call('HGET', message(first), 'created_at')
    call('ZADD', ordered.due, 'NX', created_at or '0', first)
  end
  return call('DEL', message(member))
end

local function list_as_timer(member, message_id, at)
  call('HSET', message(member), 'is_timer', '1')
  call('ZADD', timers, digits(tonumber(member)), member)
  call('ZADD', timers_at, at, member)
  add_label(member, timer_label(message_id))
end

local mark, saved_mark

local function read_mark()
  if not mark then
    mark = tonumber(call('GET', outbox .. ':mark')) or 0
    saved_mark = mark
  end
  return mark
end

local function save_mark()
  if mark ~= saved_mark then call('SET', outbox .. ':mark', digits(mark)) end
end

local function last_id()
  return tonumber(call('GET', outbox .. ':serial')) or 0
end

-- Lists some more delayed messages of 0.1.0 as timers. False if there are none left.
local function adopt_timers()
  local after = '(' .. digits(read_mark())
  local members = call('ZRANGE', plain.by_id, after, '+inf', 'BYSCORE', 'LIMIT', 0, STRETCH)
  for _, member in ipairs(members) do
    local one = queued(member)
    if one and not one.timer_at and one.refusals == 0 and (one.due_at or 0) > now then
      list_as_timer(member, one.message_id, digits(one.due_at))
    end
  end
  mark = #members == STRETCH and tonumber(members[STRETCH]) or last_id()
  return #members == STRETCH
end

local function publish(outgoing)
  local id = call('INCR', outbox .. ':serial')
  local member, due_at = padded(id), digits(math.max(now + outgoing.delay, outgoing.at or 0))
  if read_mark() == id - 1 then mark = id end
  call(
    'HSET', message(member), 'topic', outgoing.topic, 'created_at', digits(now),
    'message_id', outgoing.message_id, 'envelope', outgoing.envelope
  )
  if outgoing.order_key then
    local label = 'k' .. redis.sha1hex(outgoing.order_key)
    if #with_label(label, 1) == 0 then call('ZADD', ordered.due, due_at, member) end
    call('HSET', message(member), 'order_key', outgoing.order_key)
    call('ZADD', ordered.by_id, digits(id), member)
    return add_label(member, label)
  end
  call('ZADD', plain.due, due_at, member)
  call('ZADD', plain.by_id, digits(id), member)
  if outgoing.delay > 0 then list_as_timer(member, outgoing.message_id, due_at) end
end

local function cancel(message_id)
  while adopt_timers() do end
  for _, member in ipairs(with_label(timer_label(message_id), -1)) do remove(member) end
end

-- The first members of several indexes together, by score.
local function merged(indexes, least, most, limit)
  local members, scores, sources = {}, {}, 0
  for _, index in ipairs(indexes) do
    local found = call('ZRANGE', index, least, most, 'BYSCORE', 'LIMIT', 0, limit, 'WITHSCORES')
    if #found > 0 then sources = sources + 1 end
    for i = 1, #found, 2 do
      members[#members + 1], scores[found[i]] = found[i], tonumber(found[i + 1])
    end
  end
  if sources > 1 then
    table.sort(members, function(one, other) return scores[one] < scores[other] end)
  end
  for i = #members, limit + 1, -1 do members[i] = nil end
  return members
end

-- If an index by id is longer than another, a member that only it has: the first such, if it has
-- all of the other's. The search is by halves, so a million that they share cost 20 steps.
local function surplus(index, other)
  local low, high = 0, call('ZCARD', other)
  if call('ZCARD', index) <= high then return end
  while low < high do
    local rank = math.floor((low + high) / 2)
    local is_ahead = call('ZRANGE', index, rank, rank)[1] < call('ZRANGE', other, rank, rank)[1]
    if is_ahead then high = rank else low = rank + 1 end
  end
  return call('ZRANGE', index, low, low)[1]
end

local function first_due_timer()
  return call('ZRANGE', timers_at, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, 1)[1]
end

local function is_gone(member)
  return call('EXISTS', message(member)) == 0
end

-- 0.1.0 leaves the timers that it has sent or discarded in the indexes that it does not know.
local function leftover()
  local first = first_due_timer()
  return first and is_gone(first) and first or surplus(timers, plain.by_id)
end

local function kind_of(member)
  return call('ZSCORE', ordered.by_id, member) and ordered or plain
end

-- name: due
-- flags: no-writes
local is_tidy = read_mark() == last_id() and not leftover()
return { merged({ plain.due, ordered.due }, '-inf', digits(now), request.limit), is_tidy }

-- name: tidy
-- flags: allow-oom
-- Says whether another call would find more to do.
local more = adopt_timers()
save_mark()
for _ = 1, 100 do
  local member = leftover()
  if not member then return more end
  remove(member)
  call('ZREM', timers, member) -- even if its label was deleted by hand
  call('ZREM', timers_at, member)
end
return true

-- name: take
-- flags: allow-oom
-- Relaying frees memory, so it goes on when the server is full.
return each(function(member)
  local taken = queued(member)
  if not taken then
    remove(member)
    return
  end
  if not taken.due_at or taken.due_at > now then return end -- another relay was quicker
  taken.due_at = now + request.hold
  call('ZADD', (taken.order_key and ordered or plain).due, digits(taken.due_at), member)
  taken.envelope = read_field(message(member), 'envelope')
  return taken
end)

-- name: remove
-- flags: allow-oom
return each(function(id)
  return remove(padded(id))
end)

-- name: cancel
-- flags: allow-oom
cancel(request.message_id)
save_mark()

-- name: refuse
-- flags: allow-oom
return each(function(one)
  local member = padded(one.id)
  if is_gone(member) then return end
  local kind = kind_of(member)
  call('HINCRBY', message(member), 'refusals', 1)
  call('HSET', message(member), 'error', one.error)
  call('ZADD', kind.due, 'XX', digits(now + one.delay), member)
  call('SADD', kind.refused, member)
end)

-- name: refused
-- flags: no-writes
local index = (request.ordered and ordered or plain).refused
return call('SSCAN', index, request.cursor or '0', 'COUNT', 1000)

-- name: hurry
-- flags: allow-oom
return each(function(id)
  call('ZADD', kind_of(padded(id)).due, 'XX', 'LT', digits(now), padded(id))
end)

-- name: queued
-- flags: no-writes
return each(function(id)
  return queued(padded(id))
end)

-- name: page
-- flags: no-writes
-- The id that the next stretch of the indexes starts after, if there is one; and this stretch.
local indexes = { plain.by_id, ordered.by_id }
local members = merged(indexes, '(' .. digits(request.after), '+inf', request.limit)
local page = {}
for _, member in ipairs(members) do page[#page + 1] = queued(member) end
return { #members == request.limit and tonumber(members[#members]), page }

-- name: timers
-- flags: no-writes
local members, last = stretch_after(timers_at, request.after or { now + 1, '' }, request.size)
local page = {}
for _, member in ipairs(members) do page[#page + 1] = queued(member) end
return { last, page }

-- name: find
-- flags: no-writes
-- As `page`. The first call finds the timers, and passes over those ahead of all other messages.
local found = {}

local function consider(member, timer)
  local message_id, is_timer = unpack(call('HMGET', message(member), 'message_id', 'is_timer'))
  if message_id == request.message_id and is_timer == timer then
    found[#found + 1] = queued(member)
    found[#found].envelope = call('HGET', message(member), 'envelope')
  end
end

local from = request.after and request.after + 1
if not from then
  for _, member in ipairs(with_label(timer_label(request.message_id), -1)) do
    consider(member, '1')
  end
  local first = surplus(plain.by_id, timers) or last_id() + 1
  from = math.min(tonumber(first), tonumber(call('ZRANGE', ordered.by_id, 0, 0)[1] or first))
end
local members = merged({ plain.by_id, ordered.by_id }, digits(from), '+inf', STRETCH)
for _, member in ipairs(members) do consider(member, false) end
return { #members == STRETCH and tonumber(members[STRETCH]), found }

-- name: counts
-- flags: no-writes
local oldest

local function consider(member)
  local one = member and queued(member)
  if one then oldest = math.min(oldest or math.huge, one.timer_at or one.created_at) end
end

consider(surplus(plain.by_id, timers))
consider(first_due_timer())
consider(call('ZRANGE', ordered.by_id, 0, 0)[1])
local in_order = call('ZCARD', ordered.by_id)
return {
  call('ZCARD', plain.due) + in_order,
  call('SCARD', plain.refused) + call('SCARD', ordered.refused),
  oldest or false,
  in_order - call('ZCARD', ordered.due),
  call('ZCOUNT', timers_at, '(' .. digits(now), '+inf'),
}
