-- Heartbeats go on when the server is full: a worker that waits for room is not dead.

-- name: shared
local workers = prefix .. 'workers'

local function members()
  local all = {}
  for i, packed in ipairs(call('HVALS', workers)) do all[i] = unpack_all(packed) end
  return all
end

-- name: join
-- flags: allow-oom
request.member.seen_at = now
call('HSETNX', workers, request.member.id, pack(request.member))

-- name: beat
-- flags: allow-oom
local packed = call('HGET', workers, request.worker)
if not packed then return false end
local member = unpack_all(packed)
member.seen_at, member.score = now, request.score
call('HSET', workers, member.id, pack(member))
return true

-- name: reap
-- flags: allow-oom
local dead = {}
for _, member in ipairs(members()) do
  if member.lease <= request.contact and member.seen_at < now - member.lease * 1000000 then
    call('HDEL', workers, member.id)
    dead[#dead + 1] = member
  end
end
return dead

-- name: deregister
-- flags: allow-oom
for _, member in ipairs(members()) do
  if member.process == request.process then call('HDEL', workers, member.id) end
end

-- name: members
-- flags: no-writes
return members()

-- name: remember
-- flags: allow-oom
-- A worker must be able to start on a full server, to relay the outbox.
return each(function(handler)
  call('HSET', prefix .. 'handlers', handler.name, handler.packed)
end)

-- name: known
-- flags: no-writes
return call('HVALS', prefix .. 'handlers')

-- name: forget
-- flags: allow-oom
call('HDEL', prefix .. 'handlers', request.name)
call('HDEL', prefix .. 'brakes', request.name)
call('HDEL', prefix .. 'schedules', request.name)

-- name: has_due
-- flags: no-writes
local waiting = prefix .. 'waiting:' .. request.name
return #call('ZRANGE', waiting, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, 1) > 0

-- name: counts
-- flags: no-writes
local function claims(handler)
  local running, orphaned = 0, 0
  for _, owner in ipairs(call('SMEMBERS', prefix .. 'owners:' .. handler)) do
    local claimed = call('SCARD', index_of('claimed', handler, owner))
    if is_live(owner) then
      running = running + claimed
    elseif owner ~= 'dismissed' then
      orphaned = orphaned + claimed
    end
    running = running + call('ZCARD', index_of('handed', handler, owner))
  end
  return running, orphaned
end

local counts = {}
for i, handler in ipairs(call('SMEMBERS', prefix .. 'indexed')) do
  local behind = call('SCARD', prefix .. 'behind:' .. handler)
  local waiting = call('ZCARD', prefix .. 'waiting:' .. handler) + behind
  local dead = call('ZCARD', prefix .. 'dead:' .. handler)
  local running, orphaned = claims(handler)
  counts[i] = { handler, running, waiting, dead, behind, orphaned }
end
return counts

-- name: read
-- flags: no-writes
local stored, controls = call('HGETALL', prefix .. 'brakes'), {}
for i = 1, #stored, 2 do controls[#controls + 1] = { stored[i], unpack_all(stored[i + 1]) } end
return { controls, now }

-- name: swap
-- flags: allow-oom
-- An operator must be able to pause the handler that is filling the server.
local stored = call('HGET', prefix .. 'brakes', request.handler)
if request.control.version ~= (stored and unpack_all(stored).version or 0) + 1 then return false end
call('HSET', prefix .. 'brakes', request.handler, pack(request.control))
return true
