-- name: shared
local by_id, by_due = prefix .. 'outbox', prefix .. 'outbox:due'
local refused = prefix .. 'outbox:refused'

local function message(member)
  return prefix .. 'message:' .. member
end

-- Nil if someone has deleted the message by hand.
local function queued(member)
  local topic, message_id, created_at, refusals, error =
    unpack(call('HMGET', message(member), 'topic', 'message_id', 'created_at', 'refusals', 'error'))
  if not topic then return end
  return {
    id = tonumber(member), topic = topic, message_id = message_id, error = error or nil,
    created_at = tonumber(created_at), due_at = tonumber(call('ZSCORE', by_due, member)),
    refusals = tonumber(refusals) or 0,
  }
end

local function remove(member)
  call('ZREM', by_id, member)
  call('ZREM', by_due, member)
  call('SREM', refused, member)
  return call('DEL', message(member))
end

-- name: due
-- flags: no-writes
return call('ZRANGE', by_due, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, request.limit)

-- name: take
-- flags: allow-oom
-- Relaying frees memory, so it goes on when the server is full.
return each(function(member)
  local due_at = call('ZSCORE', by_due, member)
  if not due_at or tonumber(due_at) > now then return end -- another relay was quicker
  call('ZADD', by_due, digits(now + request.hold), member)
  local taken = queued(member)
  if not taken then
    remove(member)
    return
  end
  taken.envelope = read_field(message(member), 'envelope')
  return taken
end)

-- name: remove
-- flags: allow-oom
return each(function(id)
  return remove(padded(id))
end)

-- name: refuse
-- flags: allow-oom
return each(function(one)
  local member = padded(one.id)
  if call('EXISTS', message(member)) == 0 then return end
  call('HINCRBY', message(member), 'refusals', 1)
  call('HSET', message(member), 'error', one.error)
  call('ZADD', by_due, digits(now + one.delay), member)
  call('SADD', refused, member)
end)

-- name: hurry
-- flags: allow-oom
local cursor, members = unpack(call('SSCAN', refused, request.cursor, 'COUNT', 1000))
for _, member in ipairs(members) do call('ZADD', by_due, 'XX', 'LT', digits(now), member) end
return cursor

-- name: page
-- flags: no-writes
-- The id that the next stretch of the index starts after, if there is one; and this stretch.
local after = '(' .. digits(request.after)
local members = call('ZRANGE', by_id, after, '+inf', 'BYSCORE', 'LIMIT', 0, request.limit)
local page = {}
for _, member in ipairs(members) do page[#page + 1] = queued(member) end
return { #members == request.limit and tonumber(members[#members]), page }

-- name: counts
-- flags: no-writes
local first = call('ZRANGE', by_id, 0, 0)[1]
local oldest = first and queued(first)
return { call('ZCARD', by_id), call('SCARD', refused), oldest and oldest.created_at or false }
